"""Scripts in `uroce lab`. The checks here run on a Host and in a virtual machine alike."""
import re

from .counters import counters_by_process

MESSAGE = 10000  # bytes from each rank of alltoall to each other

# `connect NAME SERVER CLIENT RAIL` starts two `steady` programs. `flows NAME` returns once they have moved more data.
PRELUDE = r"""
set -e
: "${QP_TIMEOUT:=16}"; export QP_TIMEOUT
listening() { until uroce on "$1" grep -q ":$(printf %04X "$2") [0:]* 0A" /proc/net/tcp; do sleep 0.02; done; }
connect() {
    local idle in out
    mkfifo "$TMPDIR/$1".{idle,in,out}
    exec {idle}<>"$TMPDIR/$1.idle" {in}<>"$TMPDIR/$1.in"
    UROCE_NETDEV=rail$4 uroce on "host$2" steady <&$idle 2>/dev/null &
    listening "host$2" 18515
    UROCE_NETDEV=rail$4 uroce on "host$3" steady "10.77.$4.$2" <&$in >"$TMPDIR/$1.out" &
    exec {out}<"$TMPDIR/$1.out"
    declare -g "$1_in=$in" "$1_out=$out"
    flows "$1"
}
flows() { local in=$1_in out=$1_out; echo >&"${!in}"; read -r <&"${!out}"; }
stops() { while flows "$1"; do :; done; }
"""


def in_lab(host, script, options="", **run):
    return host.run(["uroce", "lab", *options.split(), "--", "bash", "-c", PRELUDE + script], device=False, **run)


def check_all_to_all(host, hosts, ranks, **run):
    """Returns the neighbour entries of the whole lab that count against Linux's limits. The QPs' timeout is long,
    because a rank may wait a minute for an emulated processor."""
    job = in_lab(host, f"""
        mkfifo $TMPDIR/lines; exec 3<>$TMPDIR/lines
        for rank in $(seq 0 {ranks - 1}); do
            uroce on host$((rank % {hosts} + 1)) alltoall $TMPDIR/meeting $rank {ranks} >&3 || kill $$ &
            read -r <&3
        done
        for rank in $(seq {ranks}); do read -r <&3; echo "$REPLY"; done
        wait
        for host in $(seq {hosts}); do uroce on host$host ip neighbour show nud all; done
        """, f"--hosts {hosts} --log info", env={"QP_TIMEOUT": "24"}, **run)
    assert job.stdout.count(f"checked {ranks} messages") == ranks
    totals = counters_by_process(job).values()
    assert len(totals) == ranks
    for rank in totals:
        assert rank["sent_bytes"] - rank["shm_sent_bytes"] >= (ranks - ranks // hosts) * MESSAGE
    entries = [line for line in job.stdout.splitlines() if " dev " in line]
    assert sum("PERMANENT" in entry for entry in entries) == hosts * (hosts - 1)
    return [entry for entry in entries if "PERMANENT" not in entry]


def check_partition(host, **run):
    job = in_lab(host, """
        connect across 1 2 0
        connect beside 3 2 0
        uroce fault partition host1 host2
        stops across
        flows beside
        uroce fault heal
        connect again 1 2 0
        """, "--hosts 3", **run)
    assert re.search(r"IBV_WC_RETRY_EXC_ERR.*a partition separates host2 from host1", job.stderr)


def check_one_rail_down(host, **run):
    job = in_lab(host, """
        connect first 1 2 0
        connect second 1 2 1
        uroce fault host1 port down uroce0
        stops first
        flows second
        uroce fault host1 port up
        connect again 1 2 0
        flows second
        """, "--rails 2", **run)
    assert job.stdout.startswith("host1 uroce0: port down\nhost1 uroce1: port up\n")
    assert re.search(r"IBV_WC_RETRY_EXC_ERR.*the port of host1 on rail0 is down", job.stderr)
