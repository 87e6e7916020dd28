"""This build with the earlier release that scripts/build-old-release builds. Both run this build's test programs."""
import copy
import json
import os
import signal
import time
from pathlib import Path

import pytest

from harness import Pair
from harness.broker import brokers
from harness.cm import start_held_connection, start_server
from harness.counters import counters
from harness.patient import Patient
from synthetic import CAPTURES, Trace
from test_cm import check_rping, check_udaddy
from test_robustness import STOP_SECONDS, Steady
from test_tid import run_converted
from test_transfer import ALL_MODES, RELIABLE

FAULTS = "drop:nth=2,dup:nth=3,corrupt:nth=4,delay=1ms:nth=6"
COMMENTS = [None, "fault: drop", None, "fault: dup", "fault: corrupt", None, "fault: delay 1000 us"]


def running(release, host):
    """The same host, on which `uroce` is that of the release in this folder."""
    view = copy.copy(host)
    view.env = host.env | {"PATH": f"{release}/bin:{host.env['PATH']}"}
    return view


@pytest.fixture(params=["old_serves", "new_serves"])
def releases(request, old_release, stage):
    """The folders of the server's release and the client's."""
    return (old_release, stage) if request.param == "old_serves" else (stage, old_release)


@pytest.fixture
def two_hosts(veth, releases):
    return Pair(running(releases[0], veth.server), running(releases[1], veth.client))


@pytest.fixture(params=["old_broker", "new_broker"])
def one_host(request, host, releases, old_release, stage):
    """A process that stays keeps one release's broker running."""
    first = old_release if request.param == "old_broker" else stage
    Patient(running(first, host))
    [broker] = brokers(host)
    assert Path(f"/proc/{broker}/exe").readlink() == first / "bin/uroce"
    yield Pair(running(releases[0], host), running(releases[1], host))
    assert brokers(host) == [broker]


def test_each_end_loads_its_own_library(two_hosts, releases):
    for host, release in zip((two_hosts.server, two_hosts.client), releases):
        assert f"{release}/lib/uroce/liburoce.so" in host.run("cat /proc/self/maps").stdout


def test_every_operation(two_hosts):
    two_hosts.run(f"transfer -n 3 -s {2 << 20} -m {','.join(ALL_MODES)}")
    assert min(two_hosts.server.udp_datagrams(), two_hosts.client.udp_datagrams()) > 100


def test_reliable_operations_with_loss(two_hosts):
    two_hosts.lose(2)
    two_hosts.run(f"transfer -n 2 -s {1 << 20} -m {','.join(RELIABLE)}", timeout=120)
    assert two_hosts.dropped() > 50


def test_tid_rdma(two_hosts):
    assert all(counters(end)["tid_rcvd_transfers"] for end in run_converted(two_hosts))


def test_tid_rdma_with_loss(two_hosts):
    two_hosts.lose(3)
    for end in run_converted(two_hosts):
        assert counters(end)["tid_rcvd_transfers"] and counters(end)["resent_pkts"]
    assert two_hosts.dropped() > 10


def check_rdma_cm(pair):
    check_rping(pair)
    check_udaddy(pair)
    server = start_server(pair.server)
    assert "REJECTED 28 no thanks" in pair.client.run(f"connections reject {pair.address} 7000").stdout
    assert "REJECTED 8" in pair.client.run(f"connections hold {pair.address} 7001").stdout
    client = pair.client.run(f"connections cycle {pair.address} 7000 3")
    assert client.stdout.count("ESTABLISHED 0 welcome") == client.stdout.count("DISCONNECTED") == 3
    server.wait_until(lambda: server.stdout.count("DISCONNECTED") == 3, "three disconnections")

    client = start_held_connection(pair.client, pair.address)
    server.wait_until(lambda: server.stdout.count("ESTABLISHED") == 4, "the fourth connection")
    client.kill()
    server.wait_until(lambda: server.stdout.count("DISCONNECTED") == 4, "the killed client's disconnection")
    client = start_held_connection(pair.client, pair.address)
    server.kill()
    assert "DISCONNECTED" in client.finish().stdout


def test_rdma_cm(two_hosts):
    check_rdma_cm(two_hosts)


def test_verbs_on_one_host(one_host):
    one_host.run(f"transfer -n 2 -s {1 << 20} -m {','.join(ALL_MODES)}")


def test_rdma_cm_on_one_host(one_host):
    check_rdma_cm(one_host)


def test_a_stopped_old_process_is_waited_for(host, old_release):
    """The retries of these QPs last for an eighth of a second."""
    traffic = Steady(Pair(running(old_release, host), host), timeout=12)
    os.kill(traffic.ends[0].pid, signal.SIGSTOP)
    time.sleep(STOP_SECONDS)
    os.kill(traffic.ends[0].pid, signal.SIGCONT)
    traffic.finish()


def test_stat_lists_an_old_process(host, old_release):
    old, new = Patient(running(old_release, host)), Patient(host)
    listed = json.loads(host.run("uroce stat --json", device=False).stdout)["processes"]
    status = {process["pid"]: process["status"] for process in listed}
    assert status.keys() == {old.pid, new.pid}
    assert status[new.pid] == "running" and status[old.pid] in ("running", "another version of uroce")


def check_capture(build, path):
    trace = Trace(build)
    report = trace.json(path)
    assert [packet.get("comment") for packet in report["packets"]] == COMMENTS
    assert (report["summary"]["frames"], report["summary"]["bad_icrcs"]) == (len(COMMENTS), 1)
    assert "fault" in {event["kind"] for event in report["events"]}
    assert trace.run(path)[1] == ""


def test_trace_reads_what_the_old_release_captures(host, old_release, build):
    running(old_release, host).run("datagrams 6", options=f"--pcap old.pcapng --fault {FAULTS}")
    check_capture(build, host.folder / "old.pcapng")


def test_trace_reads_a_stored_capture_of_the_old_release(build):
    check_capture(build, CAPTURES / "uroce-faults.pcapng")


def test_a_peer_of_the_old_release_is_asked_why_it_does_not_answer(host, old_release):
    running(old_release, host).serve("ibv_rc_pingpong -g 0", 18515, options="--link ib")
    client = host.run("ibv_rc_pingpong -g 0 127.0.0.1", status=1)
    assert "RETRY_EXC_ERR: the peer uses --link ib, and this process --link roce" in client.stderr
