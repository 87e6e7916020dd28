"""UC and UD over UDP go as fast as the receiver reads, and a receiver that reads loses nothing."""
import pytest
from scapy.contrib.roce import BTH
from scapy.layers.l2 import Ether

from harness import Pair
from harness.counters import counters
from harness.host import STOCK_BUFFER
from harness.tap import Tap
from test_old_release import running

WIRE = "--wire --log info"
CREDIT_REQUEST, CREDIT = 0xc2, 0xc3
OPCODE_OFFSET = 42
NOT_RUN = 77


def stream(host, arguments, options=""):
    process = host.run(f"unreliable_stream {arguments}", options=f"{WIRE} {options}", status=None)
    if process.status == NOT_RUN:
        pytest.skip("the machine kept the receiver from posting receives for longer than packets wait")
    assert process.status == 0, process.stderr
    totals = counters(process)
    assert host.udp_datagrams() > 20 and host.udp_count("RcvbufErrors") == 0
    # Credit's own packets are no QP's, and are not dropped either.
    assert totals["rcvd_pkts"] == totals["sent_pkts"] and not totals["rcvd_dropped_pkts"]


@pytest.mark.parametrize("link_format", ["roce", "ib", "opa"])
@pytest.mark.parametrize("kind, size, count", [("ud", 4096, 5000), ("ud", 8, 15000), ("uc", 100000, 300)])
def test_every_message_arrives(host, kind, size, count, link_format):
    stream(host, f"{kind} {size} {count} 1 0", f"--link {link_format}")


@pytest.mark.parametrize("kind", ["ud", "uc"])
def test_single_packets_fit_the_receive_buffer(host, kind):
    host.send_single_packets()
    stream(host, f"{kind} 4096 5000 1 0")


def test_senders_share_a_receiver(host):
    stream(host, "ud 4096 3000 2 0")


@pytest.mark.parametrize("kind", ["ud", "uc"])
def test_a_slow_program_holds_its_sender_back(host, kind):
    """That is more than a process keeps for QPs without a receive, and the pace alone would send it too soon."""
    host.env["UROCE_RCVBUF"] = str(20 * STOCK_BUFFER)
    stream(host, f"{kind} 4096 6000 1 60")


def credit_frames(tap):
    return [frame for frame in tap.frames() if frame[OPCODE_OFFSET] in (CREDIT_REQUEST, CREDIT)]


def write_stream(pair, count, options="", size=16384):
    """A UC WRITE needs no receive, so perftest ends whatever is lost."""
    pair.client.send_single_packets()
    with Tap(pair.server) as there, Tap(pair.client) as back:
        ends = pair.run(f"ib_write_bw -F -x {{gid}} -c UC -s {size} -n {count}", options=f"--log info {options}")
        return ends, credit_frames(there), credit_frames(back)


def test_hosts_exchange_credit_with_a_right_icrc(veth):
    _, requests, answers = write_stream(veth, 300)
    asked = {frame[-19:-8] for frame in requests}
    assert answers and all(frame[-19:-8] in asked for frame in answers)
    for frame in requests[:20] + answers[:20]:
        packet = Ether(frame)
        packet[BTH].icrc = None
        assert bytes(packet) == frame


@pytest.mark.parametrize("count, options", [(5, ""), (100, "--extensions off"), (100, "--pcap both.pcapng")])
def test_no_credit_is_asked_for(veth, count, options):
    _, requests, answers = write_stream(veth, count, options, 4096)
    assert not requests and not answers


def test_lost_credit_does_not_stop_the_sender(veth):
    veth.client.drop(50)
    (_, client), requests, _ = write_stream(veth, 300)
    assert requests and counters(client)["sent_bytes"] == 300 * 16384


def test_old_release_drops_requests_without_a_word(veth, old_release):
    (server, _), requests, answers = write_stream(Pair(running(old_release, veth.server), veth.client), 100)
    assert 0 < len(requests) < 30 and not answers
    assert counters(server)["rcvd_dropped_pkts"] and "warning" not in server.stderr
