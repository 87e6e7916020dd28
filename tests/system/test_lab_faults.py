"""Faults on a lab's links, and the options and tools that cover all its hosts."""
import json
import re
import shutil

import pytest

from harness.counters import counters_by_process
from harness.lab import check_one_rail_down, check_partition, in_lab

# Connects by TCP to a closed port of every host, and awaits the refusals of those that it is given. No other may come.
PROBE = """
import select, socket, sys
sockets = {host: socket.socket() for host in "1234"}
for host, one in sockets.items():
    one.setblocking(False)
    one.connect_ex((f"host{host}-rail1", 1))
assert all(select.select([], [sockets.pop(host)], [], 30)[1] for host in sys.argv[1])
assert not select.select([], sockets.values(), [], 0.1)[1]
"""
TRANSFER = """uroce on host2 transfer -m send,write -n 1 -s 100000 & listening host2 18515
              transfer -m send,write -n 1 -s 100000 10.77.0.2; wait $!"""


def test_a_partition_ends_a_transfer_and_heal_allows_a_new_one(host):
    check_partition(host)


def test_one_rail_down_leaves_the_other_running(host):
    check_one_rail_down(host)


def test_partitions_cut_tcp_between_the_named_hosts_and_add_up(host):
    job = in_lab(host, f"""
        reach() {{ for host in 1 2 3 4; do uroce on host$host python3 -c '{PROBE}' $1; shift; done; }}
        uroce fault partition 'HOST1, host2' host3; reach 124 124 34 1234
        uroce fault partition host4 host1; reach 12 124 34 234
        uroce fault host1 | tail -n 1
        uroce fault heal; reach 1234 1234 1234 1234""", "--hosts 4 --rails 2")
    assert job.stdout == "host1 is cut off from host3,host4\n"


def test_a_partition_cuts_broadcasts(host):
    """host3's datagram is sent after host2's, so it would not be the first if that had come through."""
    send = "import socket; s = socket.socket(type=socket.SOCK_DGRAM); s.setsockopt(1, socket.SO_BROADCAST, 1); " \
           "s.sendto(socket.gethostname().encode(), (\"10.77.0.255\", 7000))"
    receive = "import socket; s = socket.socket(type=socket.SOCK_DGRAM); s.bind((\"\", 7000)); print(flush=True); " \
              "print(s.recv(9).decode())"
    job = in_lab(host, f"""uroce fault partition host1 host2; exec 3< <(python3 -c '{receive}'); read -r <&3
                           for host in host2 host3; do uroce on $host python3 -c '{send}'; done; cat <&3""",
                 "--hosts 3")
    assert job.stdout == "host3\n"


def test_a_port_raises_events_and_a_patient_qp_survives(host):
    in_lab(host, """
        exec 3< <(uroce on host2 flap); server=$!; listening host2 18515
        flap 10.77.0.2 & client=$!
        read -r <&3; uroce fault host2 port down
        read -r <&3; uroce fault host2 port up
        wait $client; wait $server""")


def test_rdma_connect_is_told_of_the_partition(host):
    job = in_lab(host, """uroce fault partition host1 host2
                          grep -m 1 rdma_connect < <(rping -c -a 10.77.0.2 2>&1)""")
    assert "a partition separates host1 from host2" in job.stdout


def test_stat_and_fault_reach_every_host(host):
    job = in_lab(host, """
        connect pair 2 3 0
        uroce stat --json >stat.json; uroce stat
        uroce fault "$(pgrep -n -x steady)" delay=1us""", "--hosts 3")
    server, client = json.loads((host.folder / "stat.json").read_text())["processes"]
    assert (server["host"], client["host"]) == ("host2", "host3")
    assert client["qps"][0]["peer"] == {"qp": server["qps"][0]["qp"], "address": "10.77.0.2", "pid": server["pid"],
                                        "link": "udp"}
    assert f"{client['pid']} steady on host3  uroce0 on rail0" in job.stdout and "faults: delay=1us" in job.stdout


@pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")
def test_top_shows_every_host(host):
    in_lab(host, """
        connect pair 2 3 0
        SHELL=/bin/sh tmux new-session -d -x 120 'uroce top'
        until tmux capture-pane -p | grep -c 'steady on host[23]' | grep -q 2; do sleep 0.05; done""", "--hosts 3")


def test_check_covers_every_host(host):
    job = in_lab(host, "cd /; uroce on host2 mistakes overlapping-receives || echo $?",
                 "--check=strict --check-report report")
    assert job.stdout.endswith("70\n") and json.loads((host.folder / "report").read_text().splitlines()[0])


def test_faults_apply_to_every_host_with_one_seed(host):
    job = in_lab(host, TRANSFER, "--fault drop=10% --log info")
    assert [bool(one["resent_pkts"]) for one in counters_by_process(job).values()] == [True, True]
    assert job.stderr.count("injecting faults") == 1


def test_one_capture_holds_each_packet_of_every_host_once(host):
    job = in_lab(host, f"mkdir elsewhere; cd elsewhere; {TRANSFER}", "--pcap lab.pcapng --log info --extensions off")
    sources = host.run("tshark -r lab.pcapng -T fields -e ip.src", device=False).stdout.split()
    assert sorted(map(sources.count, ["10.77.0.1", "10.77.0.2"])) == \
        sorted(one["sent_pkts"] for one in counters_by_process(job).values())


def test_the_adapter_names_the_devices_of_every_host(host):
    job = in_lab(host, "uroce fault host2 port down mlx5_1; uroce on host2 busybox ls /sys/class/infiniband",
                 "--adapter connectx --rails 2")
    assert job.stdout == "host2 mlx5_0: port up\nhost2 mlx5_1: port down\nmlx5_0\nmlx5_1\n"


@pytest.mark.parametrize("arguments, message", [
    ("partition host1", "takes two lists"),
    ("partition host1 host2 host2", "takes two lists"),
    ("partition host1 ,", "each side of a partition needs a host"),
    ("partition host1,host2 host2", "host2 is on both sides"),
    ("partition host1 host3", "there is no host 'host3'"),
    ("heal now", "unexpected argument 'now'"),
    ("host2 port", "expected 'port down' or 'port up'"),
    ("host2 drop=1%", "other faults take a PID"),
    ("host2 port down uroce1", "there is no device 'uroce1'"),
    ("node2 port down", "there is no host 'node2'"),
])
def test_a_bad_fault_changes_nothing(host, arguments, message):
    job = in_lab(host, f"uroce fault {arguments} || echo $?; uroce fault host2")
    assert message in job.stderr and job.stdout == "2\nhost2 uroce0: port up\n"


@pytest.mark.parametrize("arguments", ["heal", "partition host1 host2", "host1 port down"])
def test_outside_a_lab(host, arguments):
    assert re.search("only inside a lab", host.run(f"uroce fault {arguments}", device=False, status=2).stderr)
