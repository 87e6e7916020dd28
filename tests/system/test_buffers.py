"""With a stock kernel's socket buffers, a link that loses nothing must not make the sockets lose anything."""
import pytest

from harness.counters import counters
from harness.host import STOCK_BUFFER

SLOW_AND_LOSSLESS = "tc qdisc add dev net0 root tbf rate {}mbit burst 16k limit 20m"


def perftest(pair, operation, arguments, options=""):
    return pair.run(f"ib_{operation}_bw -F -x {{gid}} {arguments}", options=f"--log info {options}")


def with_buffers(pair, server, client):
    pair.server.env["UROCE_RCVBUF"], pair.client.env["UROCE_RCVBUF"] = str(server), str(client)
    return pair


def overflows(pair, counter):
    return sum(host.udp_count(counter) for host in (pair.server, pair.client))


@pytest.mark.parametrize("operation, mtu, size, extensions, ipv6", [
    ("write", 256, 65536, "off", False),
    ("write", 512, 65536, "off", True),
    ("write", 1024, 1024, "off", False),
    ("write", 1024, 65536, "off", False),
    ("write", 2048, 65536, "off", False),
    ("send", 4096, 65536, "off", True),
    ("read", 1024, 65536, "off", True),
    ("read", 4096, 1 << 20, "off", False),
    ("write", 1024, 1 << 20, "on", False),
    ("read", 4096, 1 << 20, "on", True),
])
def test_a_window_of_single_packets_fits_the_receive_buffer(network, operation, mtu, size, extensions, ipv6):
    pair = with_buffers(network.veth(9000, ipv6), STOCK_BUFFER, STOCK_BUFFER)
    pair.server.send_single_packets()
    pair.client.send_single_packets()
    arguments = f"-m {mtu} -s {size} -n {(8 << 20) // size} -t {(2 << 20) // size}"
    perftest(pair, operation, arguments, f"--extensions {extensions}")
    assert overflows(pair, "RcvbufErrors") == 0


def test_small_messages_both_ways_leave_room_for_their_acks(veth):
    with_buffers(veth, STOCK_BUFFER, STOCK_BUFFER)
    veth.server.send_single_packets()
    veth.client.send_single_packets()
    perftest(veth, "write", "--bidirectional -s 1024 -n 20000 -t 1000 -Q 1")
    assert overflows(veth, "RcvbufErrors") == 0


@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
@pytest.mark.parametrize("extensions", ["off", "on"])
def test_read_responses_wait_for_a_full_send_buffer(network, extensions, ipv6):
    """The client has room for more than the server can hand to its slow interface at once."""
    pair = with_buffers(network.veth(ipv6=ipv6), STOCK_BUFFER // 4, STOCK_BUFFER)
    pair.server.admin(SLOW_AND_LOSSLESS.format(80))
    server, _ = perftest(pair, "read", f"-s {1 << 20} -n 5", f"--extensions {extensions}")
    assert overflows(pair, "SndbufErrors") == counters(server)["send_err"] == 0


@pytest.mark.parametrize("options", ["", "--pcap both.pcapng"], ids=["batched", "captured"])
def test_unreliable_packets_wait_for_a_full_send_buffer(veth, options):
    with_buffers(veth, STOCK_BUFFER, STOCK_BUFFER).client.admin(SLOW_AND_LOSSLESS.format(10))
    _, client = perftest(veth, "write", "-c UC -s 65536 -n 12", options)
    assert overflows(veth, "SndbufErrors") == counters(client)["send_err"] == 0
    assert counters(client)["sent_bytes"] == 12 * 65536
