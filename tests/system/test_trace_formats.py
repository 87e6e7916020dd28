"""`uroce trace` reads every way of saving the same packets alike, and says what is wrong with a bad file."""
import gzip
import os
import pty
import socket
import struct
import subprocess

import pytest

from synthetic import (ACK, CAPTURES, ETHERNET, QP_A, QP_B, RAW, SEND_ONLY, WRITE_FIRST, WRITE_LAST, WRITE_MIDDLE,
                       Pcapng, Trace, aeth, bth, datagram, erf, frames_of, infiniband, lossy_writes, pcap, request,
                       reth, roce_v1, write_large)

SAMPLE = CAPTURES / "nak-psn-sequence.pcap"
MIRROR = bytes(12) + b"\x08\x00\x45" + bytes(8) + b"\x2f" + bytes(10) + b"\x10\x00\x88\xbe" + bytes(12)
WRAPPERS = {
    "vlan": (1, lambda frame: frame[:12] + b"\x81\x00\x60\x05" + frame[12:]),
    "qinq": (1, lambda frame: frame[:12] + b"\x88\xa8\x00\x09\x81\x00\x60\x05" + frame[12:]),
    "fcs": (1, lambda frame: frame + b"\xde\xad\xbe\xef"),
    "erspan": (1, lambda frame: MIRROR + frame),
    "vxlan": (1, lambda frame: frame[:14] + datagram(b"\x08" + bytes(7) + frame, port=4789)),
    "cooked": (113, lambda frame: struct.pack(">HHH8s", 4, 1, 6, b"") + frame[12:]),
    "cooked2": (276, lambda frame: frame[12:14] + struct.pack(">HIHBB8s", 0, 2, 1, 0, 6, b"") + frame[14:]),
    "raw": (101, lambda frame: frame[14:]),
    "null": (0, lambda frame: b"\x02\0\0\0" + frame[14:]),
    "loop": (108, lambda frame: b"\0\0\0\x02" + frame[14:]),
    "erf": (197, lambda frame: erf(2, frame + bytes(4))),
}


@pytest.fixture
def trace(build):
    return Trace(build)


def essence(report):
    """What must not depend on how the packets were saved."""
    return ([[packet.get(key) for key in ("source", "name", "qp", "psn", "length", "syndrome", "icrc", "marks")]
             for packet in report["packets"]], [event["text"] for event in report["events"]])


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("sample", [SAMPLE, CAPTURES / "ipv6-rc-send.pcap"], ids=["ipv4", "ipv6"])
def test_link_types(trace, wrapper, sample):
    link, wrap = WRAPPERS[wrapper]
    assert essence(trace.json(pcap(map(wrap, frames_of(sample)), link))) == essence(trace.json(sample))


@pytest.mark.parametrize("kind", ["pcapng", "nsecpcap", "modpcap"])
def test_files_that_editcap_wrote(trace, tmp_path, kind):
    subprocess.run(["editcap", "-F", kind, SAMPLE, tmp_path / "saved"], check=True)
    report, expected = trace.json(tmp_path / "saved"), trace.json(SAMPLE)
    assert essence(report) == essence(expected)
    assert report["summary"]["duration"] == pytest.approx(expected["summary"]["duration"], abs=1e-8)


def test_gzipped_piped_and_big_endian(trace, tmp_path):
    data, expected = SAMPLE.read_bytes(), essence(trace.json(SAMPLE))
    (tmp_path / "no suffix").write_bytes(gzip.compress(data[:999]) + gzip.compress(data[999:]))
    for capture in (data, gzip.compress(data), tmp_path / "no suffix", pcap(frames_of(SAMPLE), ETHERNET, ">")):
        assert essence(trace.json(capture)) == expected


def test_pcapng_sections_interfaces_and_options(trace):
    frames = frames_of(SAMPLE)
    first, second = Pcapng(ETHERNET, RAW), Pcapng(RAW, order=">", resolution=9)
    for index, frame in enumerate(frames[:6]):
        first.add(frame[14 * (index % 2):], ticks=index, interface=index % 2)
    first.block(0xbad, b"skip")
    for frame in frames[6:]:
        second.add(frame[14:], ticks=2_000_000)
    report = trace.json(first.data + second.data)
    assert essence(report) == essence(trace.json(SAMPLE))
    assert report["summary"]["duration"] == 0.002


def test_a_packet_seen_at_two_places_is_no_resend(trace):
    section = Pcapng(ETHERNET)
    for frame in frames_of(SAMPLE):
        section.add(frame, direction=2).add(frame, direction=1)
    report = trace.json(section.data)
    assert [packet["direction"] for packet in report["packets"][:2]] == ["out", "in"]
    assert (report["summary"]["copies"], report["summary"]["resent_packets"]) == (12, 4)


def test_other_traffic_and_other_ports(trace):
    dns, arp = datagram(b"query", port=53), bytes(28)
    capture = pcap([dns, arp, request(SEND_ONLY, 1), datagram(bth(SEND_ONLY, 5, 1), port=5000), b""])
    summary = trace.json(capture)["summary"]
    assert (summary["packets"], summary["other_frames"]) == (1, 4)
    assert "add --port 5000" in summary["warnings"][0]
    assert trace.json(capture, "--port", "5000")["summary"]["packets"] == 2
    assert "link type 105" in trace.run(pcap([dns], 105))[1]


@pytest.mark.parametrize("snap", [70, 96, 128])
def test_snap_length(trace, snap):
    report, whole = trace.json(pcap(frames_of(SAMPLE), ETHERNET, snap=snap)), trace.json(SAMPLE)
    assert essence(report)[1] == essence(whole)[1]
    assert report["connections"][0]["bytes"] == 6000
    assert (report["summary"]["unchecked_icrcs"], report["summary"]["bad_icrcs"]) == (10, 0)


def test_every_shorter_snap_length_invents_nothing(trace):
    for snap in range(40, 70, 3):
        summary = trace.json(pcap(frames_of(SAMPLE), ETHERNET, snap=snap))["summary"]
        assert summary["malformed_packets"] == summary["bad_icrcs"] == summary["gaps"] == 0
        assert snap < 42 or "snap length" in summary["warnings"][0]


@pytest.mark.parametrize("save", [lambda records: pcap(records, 197), b"".join], ids=["in pcap", "bare"])
def test_infiniband_in_erf(trace, save):
    packets = [infiniband(bth(SEND_ONLY, QP_B, 5, b"hello", ack=True), 3, 4),
               infiniband(bth(ACK, QP_A, 5, aeth()), 4, 3)]
    report = trace.json(save([erf(21, packet + b"vc", 250 * index) for index, packet in enumerate(packets)]))
    assert [(packet["slid"], packet["sl"], packet["icrc"]) for packet in report["packets"]] == \
        [(3, 3, "good"), (4, 3, "good")]
    message, = report["messages"]
    assert (message["source"], message["length"], message["latency"]) == ("LID 3", 5, 0.00025)


def test_roce_v1(trace):
    packet, = trace.json(pcap([roce_v1(bth(SEND_ONLY, QP_B, 5, b"hello")) + bytes(4)], ETHERNET))["packets"]
    assert (packet["link"], packet["source"], packet["length"], packet["icrc"]) == ("RoCEv1", "fe80::1", 5, "good")


def test_9b_and_16b_over_udp(trace):
    transport = bth(SEND_ONLY, QP_B, 5, b"12345678")
    words = [3 | 6 << 20, 4 | 2 << 20 | 2 << 29 | 1 << 28, 0x09 | 0x8001 << 16, 0]
    opa = struct.pack("<4I", *words) + b"\x04\x70" + transport[2:] + bytes(7 + 4) + b"\x47"
    frames = [bth(0xc0, QP_B, 0) + infiniband(transport, 3, 4), bth(0xc1, QP_B, 0) + opa]
    nine, sixteen = trace.json(pcap(datagram(frame[:-4])[:28] + frame for frame in frames))["packets"]
    assert (nine["link"], nine["dlid"], nine["length"], nine["icrc"]) == ("9B over UDP", 4, 8, "good")
    assert [sixteen[key] for key in ("link", "slid", "sl", "pkey", "fecn", "length")] == \
        ["16B over UDP", 3, 2, 0x8001, True, 8]


WRITE = [bth(WRITE_MIDDLE, QP_B, psn, bytes(1024)) for psn in (1, 2, 3)] + [bth(WRITE_LAST, QP_B, 4, b"end")]
BATCHES = {
    "data": WRITE,
    "acks": [bth(ACK, qp, qp, aeth()) for qp in range(10, 74)],
    "headers in the payload": [bth(SEND_ONLY, qp, 1, bth(SEND_ONLY, 9, 9) * 5) for qp in (10, 11, 12)],
    "mixed": [bth(SEND_ONLY, 10, 1, bytes(100)), bth(ACK, 11, 1, aeth())],
}


@pytest.mark.parametrize("name", BATCHES)
def test_gso_batches(trace, name):
    batch = trace.json(pcap([datagram(*BATCHES[name], ip_id=0xfffe)]))
    assert essence(batch) == essence(trace.json(pcap(map(datagram, BATCHES[name]))))
    assert batch["summary"]["good_icrcs"] == len(BATCHES[name])


@pytest.mark.parametrize("where", ["lo", "any", "any -y LINUX_SLL2"])
def test_gso_batch_from_the_kernel(trace, host, tmp_path, where):
    ip_mtu_discover, always, udp_segment, local = 10, 2, 103, bytes([127, 0, 0, 1])
    with host.entered():
        sender = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        dumpcap = subprocess.Popen(["dumpcap", "-i", *where.split(), "-f", "udp", "-c", "1", "-a", "duration:30",
                                    "-w", tmp_path / "live"], stderr=subprocess.PIPE, text=True)
    with sender, dumpcap:
        assert any(line.startswith("File:") for line in dumpcap.stderr)
        sender.bind(("127.0.0.1", 49152))
        sender.setsockopt(socket.IPPROTO_IP, ip_mtu_discover, always)
        sender.setsockopt(socket.IPPROTO_UDP, udp_segment, len(WRITE[0]) + 4)
        sender.sendto(datagram(*WRITE, source=local, destination=local, ip_id=0)[28:], ("127.0.0.1", 4791))
        dumpcap.communicate()
    assert [(packet["part"], packet["psn"], packet["icrc"]) for packet in trace.json(tmp_path / "live")["packets"]] == \
        [(psn, psn, "good") for psn in (1, 2, 3, 4)]


def test_gso_batch_that_is_damaged_or_cut(trace):
    damaged = bytearray(datagram(*WRITE))
    damaged[100] ^= 1
    assert [packet["icrc"] for packet in trace.json(pcap([damaged]))["packets"]] == ["bad", "good", "good", "good"]

    packets = [request(WRITE_FIRST, 0, reth(4099) + bytes(1024)), datagram(*WRITE), request(SEND_ONLY, 5)]
    for snap in (128, 1500):
        summary = trace.json(pcap(packets, snap=snap))["summary"]
        assert summary["gaps"] == 0 and "GSO batches" in summary["warnings"][0]


@pytest.mark.parametrize("kind", ["pcap", "pcapng", "gzip"])
def test_truncated_file_gives_what_was_read(trace, kind):
    section = Pcapng(ETHERNET)
    for frame in frames_of(SAMPLE):
        section.add(frame)
    data = {"pcap": SAMPLE.read_bytes(), "pcapng": section.data, "gzip": gzip.compress(section.data, 0)}[kind]
    out, errors = trace.run(data[:-20])
    assert "11 RDMA packets" in out and "warning" in errors and "truncated" in errors
    assert len(trace.json(data[:-20])["packets"]) == 11


@pytest.mark.parametrize("capture, cause", [
    (b"", "empty"), (b"this is only some text\n", "not a pcap"), (pcap([])[:20], "truncated"),
    (CAPTURES, "Is a directory"), (CAPTURES / "missing", "No such file")], ids=range(5))
def test_what_is_no_capture_is_refused(trace, capture, cause):
    out, errors = trace.run(capture, "--json", status=1)
    assert out == "" and cause in errors


def test_a_record_of_absurd_size_ends_the_reading(trace):
    out, errors = trace.run(SAMPLE.read_bytes() + struct.pack("<4I", 0, 0, 1 << 31, 1 << 31))
    assert "12 RDMA packets" in out and "damaged" in errors


@pytest.mark.parametrize("options", [["--port", "0"], ["--port", "x"], ["--stall", "nan"], ["-", "-"]])
def test_bad_options(trace, options):
    assert "uroce trace --help" in trace.run(SAMPLE, *options, status=2)[1]


def test_progress_shows_only_on_a_terminal(trace, tmp_path):
    write_large(tmp_path / "large", 5_000_000, lossy_writes())
    assert trace.run(tmp_path / "large")[1] == ""
    terminal, its_end = pty.openpty()
    subprocess.run([*trace.command, tmp_path / "large"], stdout=subprocess.DEVNULL, stderr=its_end, check=True)
    os.close(its_end)
    assert b"% of 5." in os.read(terminal, 4096)
    os.close(terminal)
