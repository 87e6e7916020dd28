"""UC and UD over UDP go as fast as the receiver reads, and a receiver that reads loses nothing."""
import pytest

from harness.counters import counters
from harness.host import STOCK_BUFFER

WIRE = "--wire --log info"


def stream(host, arguments, options=""):
    process = host.run(f"unreliable_stream {arguments}", options=f"{WIRE} {options}")
    totals = counters(process)
    assert host.udp_datagrams() > 20 and host.udp_count("RcvbufErrors") == 0
    # Credit's own packets are no QP's, and are not dropped either.
    assert totals["rcvd_pkts"] == totals["sent_pkts"] and not totals["rcvd_dropped_pkts"]


@pytest.mark.parametrize("link_format", ["roce", "ib", "opa"])
@pytest.mark.parametrize("kind, size, count", [("ud", 4096, 5000), ("ud", 8, 20000), ("uc", 100000, 300)])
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
    """The messages are more than a process keeps for QPs without a receive, and the pace alone would send them sooner."""
    host.env["UROCE_RCVBUF"] = str(20 * STOCK_BUFFER)
    stream(host, f"{kind} 4096 6000 1 60")
