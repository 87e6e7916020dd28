"""`uroce lab` and `uroce on`, as nobody."""
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from harness import wait_until
from harness.host import NOBODY, has_other_users
from harness.lab import check_all_to_all, in_lab

# Prints each SIGUSR1 that it gets, and ends at SIGUSR2.
COUNT_SIGNALS = """
import signal
wanted = {signal.SIGUSR1, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", flush=True)
while signal.sigwait(wanted) == signal.SIGUSR1:
    print("got", flush=True)
"""
GC_THRESH1 = 128  # the lowest of Linux's default limits on neighbour entries, for the whole machine


def lab(host, arguments, **run):
    return host.run(f"uroce lab {arguments}", device=False, **run)


def members(namespace):
    """The processes of a PID namespace."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            if os.readlink(f"/proc/{pid}/ns/pid") == namespace and ") Z " not in Path(f"/proc/{pid}/stat").read_text():
                found.append(pid)
        except OSError:
            pass
    return found


def test_hosts_look_like_separate_machines(host):
    lines = in_lab(host, """
        for host in 1 2 3; do
            uroce on host$host bash -c 'hostname; cat /proc/sys/kernel/random/boot_id; readlink /proc/self/ns/{net,ipc}
                                        echo $TMPDIR; cat /sys/class/infiniband/*/node_guid'
        done""", "--hosts 3 --rails 2").stdout.split()
    assert len(set(lines)) == len(lines) == 3 * 7 and lines[::7] == ["host1", "host2", "host3"]


def test_shared_memory_is_a_hosts_own_and_files_are_shared(host):
    job = in_lab(host, "touch /dev/shm/mine shared $TMPDIR/temporary; uroce on host2 ls /dev/shm shared $TMPDIR")
    assert job.stdout.split() == ["shared", "/dev/shm:", "/dev/shm/.uroce-lab/tmp/host1:", "temporary"]
    assert (host.folder / "shared").stat().st_uid == (NOBODY if has_other_users() else 0)


def test_names_addresses_and_mtu(host):
    job = in_lab(host, """
        getent hosts host2 host2-rail1 | awk '{ print $1 }'
        for name in HOST2 host2-rail1 10.77.1.2 localhost; do uroce on $name hostname; done
        uroce on host2 ibv_devinfo -d uroce1 -v""", "--rails 2 --mtu 1500")
    assert job.stdout.split()[:6] == ["10.77.0.2", "10.77.1.2", "host2", "host2", "host2", "host1"]
    assert re.search(r"active_mtu:\s+1024", job.stdout) and "::ffff:10.77.1.2" in job.stdout


def test_a_static_program_sees_sysfs(host):
    """busybox is linked statically, as Go's programs are."""
    job = in_lab(host, """
        show() { uroce on host2 "$@" sh -c 'cd /sys/class/infiniband; ls; cat */ports/1/gids/0 */ports/1/state \
            uroce1/device/net/*/address /sys/class/infiniband_verbs/*/ibdev' | tr '\\n' ' '; echo; }
        show; show env -u LD_PRELOAD busybox
        uroce fault host2 port down uroce1 >/dev/null
        show; show env -u LD_PRELOAD busybox""", "--rails 2")
    preloaded, static, preloaded_down, static_down = job.stdout.splitlines()
    assert static == preloaded and "0a4d:0102 4: ACTIVE 4: ACTIVE" in static
    assert static_down == preloaded_down and "4: ACTIVE 1: DOWN" in static_down


def test_the_machines_network_is_out_of_reach(veth):
    """The test's own host stands for the machine, with a server on its loopback and on its interface."""
    machine = veth.server
    machine.serve("transfer", 18515)
    job = in_lab(machine, f"""
        ip -o link | cut -d' ' -f2; ip route
        for address in 127.0.0.1 {machine.ipv4}; do (: </dev/tcp/$address/18515) || echo refused; done
        ip link add extra type veth || echo unprivileged""")
    assert re.fullmatch(r"lo:\nrail0@\w+:\n10.77.0.0/24 dev rail0 .*\nrefused\nrefused\n(unprivileged\n)?", job.stdout)
    assert "unprivileged" in job.stdout or not has_other_users()


def test_a_host_gets_no_packets_that_are_for_another(host):
    job = in_lab(host, """uroce on host2 true; uroce fault host2 port down; uroce fault host2 port up
                          echo >/dev/udp/host2/9
                          uroce on host3 cat /sys/class/net/rail0/statistics/rx_packets""", "--hosts 3")
    assert job.stdout.endswith("\n0\n")


def test_on_passes_on_what_a_child_would_inherit(host):
    job = in_lab(host, r"""
        mkdir 'a folder'; cd 'a folder'; umask 027; ulimit -Sl 48; trap '' HUP
        report='pwd; umask; ulimit -Sl; grep -E "SigIgn|SigBlk" /proc/self/status; ls /proc/self/fd
                printf "<%s>" "$VALUE" "$@"; cat - /dev/fd/7; echo errors >&2; exit 42'
        for start in env 'uroce on host2'; do
            echo input | VALUE=$'two\nlines' $start bash -c "$report" - '' 'a  b' -x 7< <(echo seventh) 2>&1 || echo $?
            echo ====
        done""")
    local, remote, _ = job.stdout.split("====\n")
    assert remote == local and remote.endswith("<two\nlines><><a  b><-x>input\nseventh\nerrors\n42\n")


def test_on_gives_the_devices_to_an_empty_environment(host):
    job = in_lab(host, """env -i "$(command -v uroce)" on host2 ibv_devices
                          uroce on host2 sh -c 'test ! -e /proc/$$/fd/0' <&-
                          uroce on host2 sh -c 'echo $#' - $(seq 50000)""", "--rails 2")
    assert "uroce1" in job.stdout and job.stdout.endswith("\n50000\n")


@pytest.mark.parametrize("through", ["", "uroce on host2"])
@pytest.mark.parametrize("command, status", [("sh -c 'exit 7'", 7), ("sh -c 'kill -TERM $$'", -signal.SIGTERM),
                                             ("no-such-program", 127), ("/etc/passwd", 126)])
def test_status(host, through, command, status):
    job = lab(host, f"{through} {command}", status=status)
    assert (command in job.stderr) == (status > 125)


@pytest.mark.parametrize("through", [[], ["uroce", "on", "host2"]], ids=["lab", "on"])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once(host, through, send):
    job = host.start(["uroce", "lab", *through, "python3", "-c", COUNT_SIGNALS], device=False, start_new_session=True)
    job.wait_for("ready")
    send(job.pid, signal.SIGUSR1)
    job.wait_for("got")
    job.kill(signal.SIGUSR2)
    assert job.finish().stdout.count("got") == 1


def test_killing_on_kills_its_command(host):
    in_lab(host, """exec 3< <(exec uroce on host2 sh -c 'echo; exec sleep 100'); read -r <&3; kill -KILL $!; cat <&3""")


@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGKILL])
def test_nothing_is_left(host, ending):
    def traces():
        return host.admin(["sh", "-c", "ip -o link; ls -A /dev/shm; cat /proc/self/mounts /etc/hosts; hostname"])
    before = traces()
    script = "uroce on host2 setsid -f nohup sleep 100; readlink /proc/self/ns/pid; exec cat"
    job = host.start(["uroce", "lab", "sh", "-c", script], device=False, stdin=subprocess.PIPE)
    namespace = job.wait_for(r"pid:\[\d+\]")[0]
    assert len(members(namespace)) >= 4
    job.kill(ending) if ending else job.popen.stdin.close()
    job.finish(-ending if ending else 0)
    if ending == signal.SIGKILL:
        wait_until(lambda: not members(namespace), "the lab's processes to end")
    assert not members(namespace) and traces() == before


def test_a_lab_that_waits_for_a_captures_reader_can_be_interrupted(host):
    host.run("mkfifo pipe", device=False)
    job = host.start("uroce lab --pcap pipe --log info true", device=False)
    job.wait_for("waiting for a reader")
    job.kill(signal.SIGTERM)
    job.finish(-signal.SIGTERM)


@pytest.mark.skipif(not has_other_users(), reason="needs root")
@pytest.mark.parametrize("folder, script, output", [
    ("closed/open", "cd -P inner; uroce on host2 sh -c 'ls; pwd -P'", "file\n{}/closed/open/inner\n"),
    ("closed", "uroce on host2 ls", ""),
])
def test_a_folder_that_root_left_us_in(host, folder, script, output):
    host.admin(["sh", "-ec", "mkdir -p closed/open/inner; touch closed/open/inner/file; chmod 700 closed"])
    job = host.run(["env", "-C", folder, "setpriv", f"--reuid={NOBODY}", "uroce", "lab", "sh", "-ec", script],
                   device=False, user=0)
    assert job.output == output.format(host.folder)


def test_under_the_environment_of_another_run(host):
    """The GitHub action sets one for the whole job."""
    job = host.run("uroce lab --rails 2 uroce on host2 busybox ls /sys/class/infiniband",
                   options="--devices 3 --name mlx5_ --check=strict --pcap all.pcapng")
    assert job.output == "mlx5_0\nmlx5_1\n"


def test_labs_run_at_once(host):
    script = """uroce fault host2 port $0 >/dev/null; touch $0; until [ -e up -a -e down ]; do sleep 0.01; done
                uroce on host2 cat /sys/class/infiniband/uroce0/ports/1/state"""
    jobs = [host.start(["uroce", "lab", "sh", "-c", script, state], device=False) for state in ("up", "down")]
    assert [job.finish().stdout for job in jobs] == ["4: ACTIVE\n", "1: DOWN\n"]


def test_ssh(host):
    job = in_lab(host, """
        ssh -x -o BatchMode=yes -p22 someone@host2 -T 'hostname; echo' "'a  b'"
        echo unread | { ssh -n host2 cat; cat; }
        echo hostname | ssh host2
        ssh elsewhere true || echo $?""")
    assert job.stdout == "host2\na  b\nunread\nhost2\n255\n" and "there is no host 'elsewhere'" in job.stderr


def test_with_no_command_a_shell_runs(host):
    job = host.start("uroce lab", device=False, stdin=subprocess.PIPE, env={"SHELL": "/usr/sbin/nologin"})
    job.popen.stdin.write(b"hostname; exit 3\n")
    job.popen.stdin.close()
    assert job.finish(3).output == "host1\n"


@pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")
@pytest.mark.parametrize("shell", ["/bin/bash", "/bin/sh"])
def test_a_terminal(host, shell):
    def tmux(*words):
        return host.run(["tmux", "-S", "tmux", *words], device=False, env={"SHELL": "/bin/sh"}).stdout

    def enter(keys, pattern):
        tmux("send-keys", *keys)
        wait_until(lambda: re.search(pattern, tmux("capture-pane", "-p"), re.MULTILINE), pattern)

    tmux("new-session", "-d", "-x", 200, f"SHELL={shell} uroce lab; echo status $?; read line; echo outer $line; cat")
    enter([""], "this shell is on host1 of 2")
    enter(["uroce on host2 sh -c 'echo waiting; while read x; do echo $x on $(hostname); done'", "Enter"], "waiting$")
    enter(["first", "Enter"], "^first on host2")
    enter(["C-z"], "Stopped")
    enter(["fg", "Enter"], r"fg\n.*done")
    enter(["second", "Enter"], "^second on host2")
    enter(["C-c"], r"\^C\s*.*[$#]$")
    enter(["exit $?", "Enter"], "^status 130")
    enter(["again", "Enter"], "^outer again")


def test_sixty_four_hosts_stay_within_the_default_neighbour_limits(host):
    assert len(check_all_to_all(host, 64, 64, timeout=180)) < GC_THRESH1


@pytest.mark.skipif(not has_other_users(), reason="needs root")
def test_root_keeps_its_rights_and_lends_them_to_nobody(host):
    job = in_lab(host, """
        install -m 600 -o nobody /etc/passwd private; uroce on host2 cmp private /etc/passwd
        setpriv --reuid nobody uroce on host2 id""", user=0, status=1)
    assert "serves only the user who started it" in job.stderr and not job.stdout


@pytest.mark.parametrize("arguments, message", [
    ("lab --hosts 251", "--hosts cannot be '251': expected a number from 1 to 250"),
    ("lab --hosts 0", "from 1 to 250"),
    ("lab --hosts 4294967298", "from 1 to 250"),
    ("lab --hosts -1", "from 1 to 250"),
    ("lab --hosts ''", "from 1 to 250"),
    ("lab --rails 9", "from 1 to 8"),
    ("lab --mtu 9k", "from 576 to 65535"),
    ("lab --netdev lo", "give --rails instead of --netdev"),
    ("lab --devices 2", "give --rails instead of --devices"),
    ("lab --check strict true", "write --check=strict"),
    ("lab --fault lose", "--fault"),
    ("on host1 true", "only inside a lab"),
    ("lab uroce on host3 true", "there is no host 'host3'; this lab has host1 to host2"),
    ("lab uroce on 10.77.1.1 true", "there is no host"),
    ("lab uroce on host2", "name a host and a command"),
    ("lab uroce on", "name a host and a command"),
])
def test_bad_arguments(host, arguments, message):
    assert message in host.run(f"uroce {arguments}", device=False, status=2).stderr


def test_inherited_devices_and_blanks_do_no_harm(host):
    job = lab(host, "--hosts ' 1 ' ibv_devices", env={"UROCE_NETDEV": "missing0,missing1"})
    assert re.findall(r"uroce\d", job.stdout) == ["uroce0"]


def test_what_cannot_work_is_refused(host):
    assert "cannot start inside another" in lab(host, "uroce lab true", status=125).stderr
    assert "each host has its own" in lab(host, "--pcap /dev/shm/lost.pcapng true", status=125).stderr
    Path("/dev/shm/lost.pcapng").unlink()
    job = in_lab(host, "mkdir /dev/shm/mine; cd /dev/shm/mine; uroce on host2 touch file", status=125)
    assert "cannot enter /dev/shm/mine on host2" in job.stderr


def test_a_folder_of_the_same_name_is_no_lab(host):
    script = """mount -t tmpfs none /dev/shm; mkdir /dev/shm/.uroce-lab; touch /dev/shm/.uroce-lab/state
                uroce lab true; uroce on host1 true"""
    assert "only inside a lab" in host.run(["sh", "-ec", script], device=False, user=0, status=2).stderr


def imitate_sysctl(name, value):
    """Only the file is imitated, in a mount namespace. seccomp gives the refusal."""
    return f"mount -t tmpfs none /proc/sys/kernel; echo {value} >/proc/sys/kernel/{name}"


@pytest.mark.parametrize("script, cure", [
    ("refuse clone", "--security-opt seccomp=unconfined"),
    ("mount --bind /dev/null /proc/keys; mount -t tmpfs none /sys/firmware;", "--security-opt systempaths=unconfined"),
    (imitate_sysctl("apparmor_restrict_unprivileged_userns", 1) + "; refuse mount",
     "sysctl kernel.apparmor_restrict_unprivileged_userns=0"),
    (imitate_sysctl("unprivileged_userns_clone", 0) + "; refuse clone", "sysctl kernel.unprivileged_userns_clone=1"),
    ("""unshare --map-root-user sh -c 'echo 0 >/proc/sys/user/max_user_namespaces; exec "$@"' -""",
     "sysctl user.max_user_namespaces"),
], ids=["seccomp", "masks", "apparmor", "debian", "limit"])
def test_where_namespaces_are_refused_one_message_gives_the_cure(host, script, cure):
    job = host.run(["unshare", "--mount", "sh", "-ec", f"{script} uroce lab true"], device=False, user=0, status=125)
    assert cure in job.stderr and len(job.stderr.splitlines()) == 1
