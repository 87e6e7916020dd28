"""One connection's trouble stays its own, and a slow path is not a dead one. tests/sim/paths tries many more shapes."""
import pytest

from harness import Pair
from harness.counters import counters

INFO = "--log info"
KIB, MIB = 1 << 10, 1 << 20
OPERATIONS = pytest.mark.parametrize("operation", ["write", "read"])


@pytest.mark.parametrize("operation, link", [("write", ""), ("write", "--wire"), ("read", "--wire")])
def test_dead_qps_hold_up_no_live_one(host, operation, link):
    host.run(f"neighbours dead_qps {operation}", options=f"--log off {link}")


@OPERATIONS
def test_a_stopped_peer_holds_up_no_other(host, operation):
    process = host.run(f"neighbours stopped_peer {operation}", options=f"{INFO} --wire")
    assert counters(process)["tid_rcvd_transfers"] >= 10


def test_delayed_packets_for_a_stopped_peer_hold_up_no_others(host):
    host.run("neighbours stopped_target write", options="--fault delay=15ms")


@OPERATIONS
def test_one_end_of_a_tid_pair_may_be_reset(host, operation):
    process = host.run(f"neighbours reset_one_end {operation}", options=f"{INFO} --wire")
    assert counters(process)["tid_rcvd_transfers"] == 16


@pytest.mark.parametrize("link", ["", "--wire"])
@OPERATIONS
def test_a_long_round_trip_is_measured(host, operation, link):
    options = f"{INFO} {link} --fault delay=20ms"
    totals = counters(*Pair(host, host).run(f"stream {operation} {KIB} 1 1 2", options=options))
    assert totals["resent_pkts"] < totals["sent_pkts"] / 4


@pytest.mark.parametrize("extensions", ["on", "off"])
@OPERATIONS
def test_a_transfer_may_take_longer_than_all_its_timeouts(host, operation, extensions):
    options = f"--wire --extensions {extensions} --fault rate=3Mbit"
    Pair(host, host).run(f"stream {operation} {512 * KIB} 1 1 0", options=options)


@OPERATIONS
def test_many_qps_behind_a_deep_queue(host, operation):
    host.admin("ip link set lo mtu 1500")
    host.admin("tc qdisc add dev lo root tbf rate 100mbit burst 16k latency 200ms")
    totals = counters(*Pair(host, host).run(f"stream {operation} {64 * KIB} 2 128 0", options=f"{INFO} --wire"))
    assert totals["rcvd_bytes"] >= 16 * MIB
