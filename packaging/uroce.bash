# Bash completion for uroce. Commands and options come from its --help.
# shellcheck shell=bash

_uroce_offer() {
    mapfile -t COMPREPLY < <(compgen "$@" -- "${current#=}")
}

# Completes the value of an option. Fails if the option takes none.
_uroce_value() {
    case $1 in
    --netdev) _uroce_offer -W "$(sed -n 's/^ *\([A-Za-z0-9_.-]*\):.*/\1/p' /proc/net/dev) auto all" ;;
    --adapter) _uroce_offer -W 'connectx e810 thor rxe portable' ;;
    --check-skip)
        _uroce_offer -W 'stale-mr bad-registration memlock early-dereg changed-buffer overlapping-receives missing-fence
            read-depth path-mtu unsignaled unpolled-cq leak'
        ;;
    --group) _uroce_offer -A group ;;
    --link) _uroce_offer -W 'roce ib opa' ;;
    --extensions | --quirks) _uroce_offer -W 'on off' ;;
    --log) _uroce_offer -W 'off error warn info debug trace' ;;
    --port | --fault | --pcap | --devices | --name | --check-* | --hosts | --rails | --mtu | --html | --stall) ;;
    *) return 1 ;;
    esac
}

# Prints the position of the program in `uroce run` or `uroce lab`. Bash makes three words of --option=value.
_uroce_program_position() {
    local i
    for ((i = 2; i < COMP_CWORD; i++)); do
        case ${COMP_WORDS[i]} in
        --) ((++i)) && break ;;
        = | :) ((++i)) ;;
        -*) _uroce_value "${COMP_WORDS[i]}" && [[ ${COMP_WORDS[i + 1]} != = ]] && ((++i)) ;;
        *) break ;;
        esac
    done
    echo "$i"
}

_uroce_fault() {
    case $COMP_CWORD:$1 in
    2:*) _uroce_offer -W 'partition heal verbs' -A hostname ;;
    *:port) _uroce_offer -W 'down up' ;;
    3:partition) _uroce_offer -A hostname ;;
    3:[0-9]*) _uroce_offer -W 'off port fail remove add fatal' ;;
    3:host*) _uroce_offer -W port ;;
    esac
}

_uroce() {
    local uroce=${COMP_WORDS[0]} command=${COMP_WORDS[1]} current=${COMP_WORDS[COMP_CWORD]}
    local option=${COMP_WORDS[COMP_CWORD - 1]} program=$COMP_CWORD
    COMPREPLY=()
    [[ $option == = ]] && option=${COMP_WORDS[COMP_CWORD - 2]}
    [[ $command == run || $command == lab ]] && program=$(_uroce_program_position)
    [[ $command == on ]] && program=3

    if ((COMP_CWORD == 1)); then
        _uroce_offer -W "--help --version $("$uroce" --help 2>/dev/null | sed -n 's/^  \([a-z]\+\) .*/\1/p')"
    elif ((program < COMP_CWORD)); then
        declare -F _command_offset >/dev/null && _command_offset "$program"
    elif [[ $option == --check && ($current == = || ${COMP_WORDS[COMP_CWORD - 1]} == =) ]]; then
        _uroce_offer -W strict
    elif _uroce_value "$option"; then
        return
    elif [[ $current == -* ]]; then
        _uroce_offer -W "--help $("$uroce" "$command" --help 2>/dev/null | sed -n 's/^  \(-., \)\?\(--[a-z-]\+\).*/\2/p')"
    elif [[ $command == run || $command == lab || $command$COMP_CWORD == on3 ]]; then
        _uroce_offer -c
    elif [[ $command == doctor || $command == on ]]; then
        _uroce_offer -A hostname
    elif [[ $command == fault ]]; then
        _uroce_fault "$option"
    fi
    return 0
}

# With nothing else to offer, bash offers file names.
complete -o default -F _uroce uroce
