"""`uroce trace` on several files, such as one from each host."""
import gzip
import random
import subprocess

import pytest

from harness.counters import counters
from synthetic import (A, ACK, B, CAPTURES, ETHERNET, QP_A, QP_B, SEND_ONLY, Trace, aeth, bth, datagram, frames_of,
                       pcap, pcap_record, request)

C = bytes([10, 0, 0, 3])
START, TRANSIT = 10**15, 40  # in microseconds
SAMPLE = CAPTURES / "nak-psn-sequence.pcap"
COUNTS = ("packets", "resent_packets", "naks", "gaps", "late_packets", "stalls", "messages", "connections")


@pytest.fixture
def trace(build):
    return Trace(build)


def conversation(rounds, sender=A, receiver=B, pause=300):
    """Yields (time, source, destination, packet, whether it arrives) for bursts of SENDs with every kind of loss.
    The IP ID is always 0, so a resend is the same to the last bit."""
    chance, now = random.Random(rounds), START + sender[3] + receiver[3]

    def send(psn, arrives=True):
        packet = datagram(bth(SEND_ONLY, QP_B, psn, b"data", ack=True), source=sender, destination=receiver, ip_id=0)
        return now, sender, receiver, packet, arrives

    def answer(psn, syndrome=0x1f, arrives=True):
        packet = datagram(bth(ACK, QP_A, psn, aeth(syndrome)), source=receiver, destination=sender, ip_id=0)
        return now, receiver, sender, packet, arrives

    for first in range(0, 3 * rounds, 3):
        loss = chance.choice(["middle", "last", "ack"] + [None] * 12)
        for index, name in enumerate(("first", "middle", "last")):
            yield send(first + index, loss != name)
            now += 5
        now += TRANSIT
        if loss == "middle":
            yield answer(first + 1, 0x60)
            now += 2 * TRANSIT
            yield send(first + 1)
        elif loss == "ack":
            yield answer(first + 2, arrives=False)
        if loss:
            now += 5 if loss == "middle" else 70000
            yield send(first + 2)
            now += 2 * TRANSIT
        yield answer(first + 2)
        now += pause


def routed(packet, marked):
    return packet[:1] + bytes([3 if marked else 2]) + packet[2:8] + bytes([packet[8] - 2]) + packet[9:]


def save(path, records):
    path.write_bytes(pcap([]) + b"".join(pcap_record(packet, time) for time, packet in sorted(records)))
    return path


def as_sent(folder, traffic):
    return save(folder / "truth", [(time, packet) for time, _, _, packet, _ in traffic])


def at_host(folder, traffic, host, offset=0, drift=0.0, marks=0):
    """What one host captures. The first `marks` packets that reach it have met congestion."""
    sent = [(time, packet) for time, source, _, packet, _ in traffic if source == host]
    arrived = [(time + TRANSIT, packet) for time, _, to, packet, arrives in traffic if to == host and arrives]
    records = sent + [(time, routed(packet, index < marks)) for index, (time, packet) in enumerate(arrived)]
    return save(folder / f"host{host[3]}", [(time + offset + int((time - START) * drift), packet)
                                            for time, packet in records])


def essence(report):
    """What must not depend on where and by which clocks the packets were captured."""
    return ([report["summary"][key] for key in COUNTS], sorted((event["kind"], event["psn"]) for event in
            report["events"] if event["kind"] != "congestion"), {message["outcome"] for message in report["messages"]})


@pytest.mark.parametrize("offset", [0, 25, -90, 70000, -3 * 10**6, 7 * 3600 * 10**6, -START + 10**6])
@pytest.mark.parametrize("order", [1, -1], ids=["sender first", "receiver first"])
def test_two_hosts_whose_clocks_differ(trace, tmp_path, offset, order):
    traffic = list(conversation(100))
    files = [at_host(tmp_path, traffic, A), at_host(tmp_path, traffic, B, offset, marks=7)][::order]
    report, truth = trace.json(files[1], files[0]), trace.json(as_sent(tmp_path, traffic))
    assert essence(report) == essence(truth) and truth["summary"]["resent_packets"] > 15
    summary = report["summary"]
    assert summary["repeats"] == sum(arrives for *_, arrives in traffic)
    assert summary["congestion_marks"] == report["connections"][0]["congestion_marks"] == 7
    assert summary["files"][1]["clock_offset"] * 1e6 == pytest.approx(order * offset, abs=TRANSIT)


@pytest.mark.parametrize("drift", [50e-6, -200e-6])
def test_clock_that_drifts(trace, tmp_path, drift):
    traffic = list(conversation(1000, pause=20000))
    report = trace.json(at_host(tmp_path, traffic, B, 10**7, drift), at_host(tmp_path, traffic, A))
    assert essence(report) == essence(trace.json(as_sent(tmp_path, traffic)))


def test_clocks_are_set_through_a_third_host(trace, tmp_path):
    traffic = [*conversation(40, A, B), *conversation(50, C, B)]
    files = [at_host(tmp_path, traffic, host, offset) for host, offset in ((A, 0), (C, -10**9), (B, 10**8))]
    report = trace.json(files[-1], *files[:-1])
    assert essence(report) == essence(trace.json(as_sent(tmp_path, traffic)))
    assert [file["clock_offset"] for file in report["summary"]["files"]] == pytest.approx([0, -1000, 100], abs=1e-4)


@pytest.mark.parametrize("order", [1, -1])
def test_captures_of_one_direction(trace, tmp_path, order):
    traffic = [each for each in conversation(100) if each[1] == A]
    files = [at_host(tmp_path, traffic, A), at_host(tmp_path, traffic, B, -5000)][::order]
    assert essence(trace.json(*files)) == essence(trace.json(as_sent(tmp_path, traffic)))


def test_captures_that_begin_and_end_at_different_times(trace, tmp_path):
    traffic = list(conversation(200))
    files = at_host(tmp_path, traffic[:550], A), at_host(tmp_path, traffic[350:], B, 10**9)
    summary = trace.json(*files)["summary"]
    missed = sum(source == A and not arrives for _, source, _, _, arrives in traffic[550:]) + \
        sum(source == B and not arrives for _, source, _, _, arrives in traffic[:350])
    assert summary["packets"] == len(traffic) - missed


def test_parts_of_a_rotated_capture_keep_their_resends(trace, tmp_path):
    traffic = list(conversation(60))
    truth = essence(trace.json(as_sent(tmp_path, traffic)))
    records = [(time, packet) for time, _, _, packet, _ in traffic]
    cuts = [index for index, (_, packet) in enumerate(records) if packet in [each for _, each in records[:index]]]
    for cut in cuts[2:8]:
        report = trace.json(save(tmp_path / "early", records[:cut]), save(tmp_path / "late", records[cut:]))
        assert essence(report) == truth and report["summary"]["repeats"] == 0


def test_resend_with_a_new_ip_id_is_no_repeat(trace, tmp_path):
    first, second = (datagram(bth(SEND_ONLY, QP_B, 1), ip_id=number) for number in (7, 8))
    report = trace.json(save(tmp_path / "a", [(0, first), (20, request(SEND_ONLY, 2))]),
                        save(tmp_path / "b", [(10, second), (30, request(SEND_ONLY, 2))]))
    assert (report["summary"]["packets"], report["summary"]["resent_packets"]) == (3, 1)


def test_damage_counts_once_wherever_it_happened(trace, tmp_path):
    good = [request(SEND_ONLY, psn, b"data") for psn in range(6)]
    bad = [packet[:-5] + b"?" + packet[-4:] for packet in good]
    report = trace.json(save(tmp_path / "a", enumerate(good[:4] + [bad[4], good[5]])),
                        save(tmp_path / "b", enumerate(good[:4] + [bad[4], bad[5]], 1)))
    assert (report["summary"]["packets"], report["summary"]["bad_icrcs"]) == (6, 2)


def test_gso_batch_that_one_host_cut_short(trace, tmp_path):
    sends = [bth(SEND_ONLY, QP_B, psn, bytes(1000)) for psn in range(3)]
    (tmp_path / "sender").write_bytes(pcap([datagram(*sends, ip_id=0)], snap=200))
    (tmp_path / "receiver").write_bytes(pcap([5, *(datagram(send, ip_id=index) for index, send in enumerate(sends))]))
    summary = trace.json(tmp_path / "sender", tmp_path / "receiver")["summary"]
    assert (summary["packets"], summary["resent_packets"]) == (3, 0)


def test_frames_are_named_by_file_and_pipes_and_gzip_work(trace, tmp_path):
    (tmp_path / "zipped").write_bytes(gzip.compress(SAMPLE.read_bytes()))
    (tmp_path / "idle").write_bytes(pcap([], ETHERNET))
    report = trace.json(SAMPLE.read_bytes(), tmp_path / "idle", tmp_path / "zipped")
    assert essence(report) == essence(trace.json(SAMPLE))
    assert [(file["frames"], file["clock_offset"]) for file in report["summary"]["files"]] == \
        [(0, None), (12, 0), (12, 0)]
    assert sorted((packet["file"], packet["frame"]) for packet in report["packets"]) == \
        [(file, frame) for file in (2, 3) for frame in range(1, 13)]
    text = trace.run(SAMPLE, tmp_path / "idle", "--html", tmp_path / "page")[0]
    assert "idle and 1 more file" in text and "   2:7 " in text


def test_bad_file_among_good_ones_is_named(trace, tmp_path):
    (tmp_path / "cut").write_bytes(pcap(frames_of(SAMPLE), ETHERNET)[:-20])
    assert "cut: the file is truncated: it ends in the middle of a record; showing the 11" in \
        trace.run(SAMPLE, tmp_path / "cut")[1]
    assert "missing: No such file" in trace.run(tmp_path / "missing", SAMPLE, status=1)[1]
    assert "overwrite" in trace.run(tmp_path / "cut", "--html", tmp_path / "cut", SAMPLE, status=1)[1]
    assert "at most 256 files" in trace.run(SAMPLE, *[SAMPLE] * 256, status=2)[1]


def test_real_hosts_agree_with_their_counters(trace, veth):
    veth.lose(3)
    folder = veth.server.folder
    veth.server.options += ["--pcap", "server"]
    veth.client.options += ["--pcap", "client"]
    totals = counters(*veth.run("ibv_rc_pingpong -g 0 -n 200 -c", options="--log info"))
    subprocess.run(["editcap", "-t", "-12.5", folder / "server", folder / "behind"], check=True)
    summary = trace.json(folder / "behind", folder / "client")["summary"]
    assert (summary["packets"], summary["resent_packets"]) == (totals["sent_pkts"], totals["resent_pkts"])
    assert summary["resent_packets"] and not summary["gaps"] and summary["messages"] == 400


@pytest.mark.parametrize("time, stalls", [("100", 0), ("60", 1), (" 60.5 ", 1), ("0.1s", 0), ("60 ms", 1),
                                          ("60000US", 1), ("99000µs", 0), ("120s", 0)])
def test_stall_takes_units(trace, time, stalls):
    capture = pcap([request(SEND_ONLY, 1, ack=True), 70000, request(SEND_ONLY, 1, ack=True)])
    assert trace.json(capture, "--stall", time)["summary"]["stalls"] == stalls


@pytest.mark.parametrize("time", ["", "0", "0s", "-5ms", "5 minutes", "1ms,", "10ns", "1e9s", "inf"])
def test_bad_stall_is_refused(trace, time):
    assert "--stall takes a time" in trace.run(SAMPLE, "--stall", time, status=2)[1]
