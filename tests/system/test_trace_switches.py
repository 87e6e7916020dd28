"""What a capture from a switch holds: ERSPAN and pauses. Scapy builds the frames, and tshark must read them alike."""
import subprocess

import pytest
from scapy.contrib.erspan import ERSPAN_II, ERSPAN_III, ERSPAN_PlatformSpecific
from scapy.contrib.mac_control import MACControlClassBasedFlowControl, MACControlPause
from scapy.layers.inet import IP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import GRE, Ether

from synthetic import CAPTURES, ETHERNET, Trace, frames_of, pcap

SAMPLE = CAPTURES / "nak-psn-sequence.pcap"
SWITCH, HOST = "02:00:00:00:00:01", "02:00:00:00:00:02"
COUNTS = ("resent_packets", "naks", "good_icrcs", "messages", "connections")


@pytest.fixture
def trace(build):
    return Trace(build)


def mirrored(header, frame, sequence=1, outer=IP(src="192.0.2.1", dst="192.0.2.2")):
    protocol = 0x88be if isinstance(header, ERSPAN_II) else 0x22eb
    gre = GRE(proto=protocol, seqnum_present=sequence)
    return bytes(Ether(src=SWITCH, dst=HOST) / outer / gre / (bytes(header) + frame))


def tshark(tmp_path, capture, *fields):
    (tmp_path / "capture").write_bytes(capture)
    command = ["tshark", "-r", tmp_path / "capture", "-T", "fields", *(f"-e{field}" for field in fields)]
    return [line.split("\t") for line in subprocess.check_output(command, text=True).splitlines()]


def counts(report):
    return [report["summary"][key] for key in COUNTS]


FORMS = {
    "plain": lambda frame: mirrored(ERSPAN_III(session_id=5, timestamp=99), frame),
    "no sequence number": lambda frame: mirrored(ERSPAN_III(), frame, sequence=0),
    "platform header": lambda frame: mirrored(ERSPAN_III(o=1, gra=2) / ERSPAN_PlatformSpecific(platf_id=3), frame),
    "over IPv6": lambda frame: mirrored(ERSPAN_III(d=1), frame, outer=IPv6(src="fd00::1", dst="fd00::2", nh=47)),
    "IP packet": lambda frame: mirrored(ERSPAN_III(ft=2), frame[14:]),
}


@pytest.mark.parametrize("form", FORMS)
def test_erspan_3(trace, form):
    report = trace.json(pcap(map(FORMS[form], frames_of(SAMPLE)), ETHERNET))
    assert counts(report) == counts(trace.json(SAMPLE))
    assert {packet["direction"] for packet in report["packets"]} == {"out" if form == "over IPv6" else "in"}


def test_tshark_finds_the_same_packets_in_erspan_3(trace, tmp_path):
    forms = [wrap for name, wrap in FORMS.items() if name != "IP packet"]  # which tshark 4.0 leaves undecoded
    capture = pcap([forms[index % len(forms)](frame) for index, frame in enumerate(frames_of(SAMPLE))], ETHERNET)
    assert tshark(tmp_path, capture, "erspan.direction", "infiniband.bth.psn") == \
        [[str(int(packet["direction"] == "out")), str(packet["psn"])] for packet in trace.json(capture)["packets"]]


@pytest.mark.parametrize("places", [[ERSPAN_III(d=0), ERSPAN_III(d=1)], [ERSPAN_II(index=1), ERSPAN_II(index=2)]])
def test_packet_mirrored_in_and_out_counts_once(trace, places):
    report = trace.json(pcap([mirrored(place, frame) for frame in frames_of(SAMPLE) for place in places], ETHERNET))
    assert counts(report) == counts(trace.json(SAMPLE)) and report["summary"]["copies"] == 12


def test_mirror_that_truncates_or_is_cut_short(trace):
    truncated = pcap([mirrored(ERSPAN_III(t=1), frame[:128]) for frame in frames_of(SAMPLE)], ETHERNET)
    summary = trace.json(truncated)["summary"]
    assert (summary["cut_packets"], summary["resent_packets"], summary["malformed_packets"]) == (10, 4, 0)
    whole = FORMS["platform header"](frames_of(SAMPLE)[0])
    assert trace.json(pcap([whole[:size] for size in range(38, 70)], ETHERNET))["summary"]["other_frames"] == 32


def pfc(source, **quanta):
    fields = {f"{name}_enabled": 1 for name in quanta} | {f"{name}_pause_time": time for name, time in quanta.items()}
    return bytes(Ether(src=source, dst="01:80:c2:00:00:01", type=0x8808) / MACControlClassBasedFlowControl(**fields))


PAUSES = [pfc(SWITCH, c3=65535), pfc(SWITCH, c3=65535, c6=0), pfc(SWITCH, c3=0), pfc(HOST, c0=7, c7=9),
          bytes(Ether(src=HOST, dst="01:80:c2:00:00:01", type=0x8808) / MACControlPause(pause_time=300))]


@pytest.mark.parametrize("wrap", [bytes, FORMS["plain"]], ids=["plain", "mirrored"])
def test_pauses_are_counted(trace, wrap):
    capture = pcap(map(wrap, PAUSES + [pfc(HOST), pfc(HOST, c1=5)[:30]]), ETHERNET)
    summary = trace.json(capture)["summary"]
    assert [summary[key] for key in ("pfc_pauses", "pfc_resumes", "link_pauses", "link_resumes")] == [3, 1, 1, 0]
    assert [tuple(entry.values()) for entry in summary["flow_control"]] == [
        (SWITCH, 3, 2, 1, 131070), (SWITCH, 6, 0, 1, 0), (HOST, 0, 1, 0, 7), (HOST, 7, 1, 0, 9),
        (HOST, None, 1, 0, 300)]
    assert summary["events"]["pause"] == 4
    text = trace.run(capture)[0]
    assert "Trouble: 3 PFC pauses, 1 link pause." in text and f"{SWITCH}, of priority 3: 2 pauses" in text


def test_tshark_reads_the_same_pauses(tmp_path):
    rows = tshark(tmp_path, pcap(PAUSES, ETHERNET), "macc.cbfc.enbv", "macc.cbfc.pause_time.c3",
                  "macc.cbfc.pause_time.c7", "macc.pause_time")
    assert rows == [["0x0008", "65535", "0", ""], ["0x0048", "65535", "0", ""], ["0x0008", "0", "0", ""],
                    ["0x0081", "0", "9", ""], ["", "", "", "300"]]


def test_pauses_seen_at_both_ends_of_a_cable_count_once(trace, tmp_path):
    for name, delay in (("switch", 0), ("host", 3)):
        (tmp_path / name).write_bytes(pcap([delay, *PAUSES, *frames_of(SAMPLE), *PAUSES], ETHERNET))
    assert trace.json(tmp_path / "host", tmp_path / "switch")["summary"]["pfc_pauses"] == 6
