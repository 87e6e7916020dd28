"""What we send, as judged by tshark and Scapy."""
import subprocess

import pytest
from scapy.contrib.roce import BTH
from scapy.layers.inet import IP
from scapy.layers.l2 import Ether
from scapy.utils import PcapWriter

from harness.tap import Tap

MODES = "mixed,atomics,rnr,access-error,invalidate,uc,ud"
RC_OPCODES = {*range(0x15), 0x16}
UC_OPCODES = {*range(0x20, 0x2c)}
UD_OPCODES = {0x64, 0x65}
UPPER_PROTOCOLS = ["rpcordma", "smc", "smb_direct", "nvme-rdma", "lnet", "iser", "infiniband_sdp", "fcoib"]
RNR_NAK, REMOTE_ACCESS_NAK = 0x20 + 12, 0x62


def arrivals(pair, command):
    """The RoCE frames that reach the server while the command runs, one for each segment of a batch."""
    pair.client.send_single_packets()
    with Tap(pair.server) as tap:
        pair.run(command)
        return tap.frames()


def decode(frames, path, fields):
    with PcapWriter(str(path), linktype=1) as writer:
        writer.write(frames)
    return tshark_fields(path, fields)


def tshark_fields(path, fields):
    # Heuristics for protocols above InfiniBand would take our test data for their own.
    command = ["tshark", "-r", path, "-T", "fields", "-E", "occurrence=f", "--disable-heuristic", "eth_over_ib",
               *(f"--disable-protocol={name}" for name in UPPER_PROTOCOLS)]
    output = subprocess.run(command + [f"-e{field}" for field in fields], capture_output=True, text=True, check=True)
    return [line.split("\t") for line in output.stdout.splitlines()]


@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
def test_tshark_decodes_every_opcode(network, tmp_path, ipv6):
    frames = arrivals(network.veth(ipv6=ipv6), f"transfer -g {{gid}} -n 20 -m {MODES}")
    rows = decode(frames, tmp_path / "sent.pcap",
                  ["infiniband.bth.opcode", "infiniband.bth.p_key", "infiniband.aeth.syndrome", "_ws.malformed"])
    opcodes, pkeys, syndromes, malformed = map(set, zip(*rows))
    assert len(rows) == len(frames)
    assert set(map(int, opcodes)) == RC_OPCODES | UC_OPCODES | UD_OPCODES
    assert pkeys == {"65535"}
    assert {str(RNR_NAK), str(REMOTE_ACCESS_NAK)} <= syndromes
    assert malformed == {""}


def test_scapy_agrees_with_every_icrc(veth):
    frames = arrivals(veth, f"transfer -n 2 -m {MODES}")
    packets = [Ether(frame) for frame in frames]
    assert len(packets) > 300
    assert len({packet[IP].id for packet in packets}) > 10, "batches count the IP ID up, and the ICRC covers it"
    for frame, packet in zip(frames, packets):
        assert packet[IP].flags == "DF"
        assert packet[BTH].compute_icrc(None) == frame[-4:]
