"""What we send, as judged by tshark and Scapy."""
import signal
import socket
import struct
import subprocess

import pytest
from scapy.contrib.roce import BTH
from scapy.layers.inet import IP
from scapy.layers.l2 import Ether
from scapy.packet import Raw
from scapy.utils import PcapWriter

from harness.process import wait_until
from harness.tap import Tap

MODES = "mixed,atomics,rnr,access-error,invalidate,uc,ud"
RC_OPCODES = {*range(0x15), 0x16}
UC_OPCODES = {*range(0x20, 0x2c)}
UD_OPCODES = {0x64, 0x65}
CREDIT_OPCODES = {0xc2, 0xc3}  # only if the pace has blocked UC or UD
UPPER_PROTOCOLS = ["rpcordma", "smc", "smb_direct", "nvme-rdma", "lnet", "iser", "infiniband_sdp", "fcoib"]
READ_REQUEST, READ_RESPONSE_FIRST, READ_RESPONSE_LAST, READ_RESPONSE_ONLY = 0x0c, 0x0d, 0x0f, 0x10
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
    assert set(map(int, opcodes)) - CREDIT_OPCODES == RC_OPCODES | UC_OPCODES | UD_OPCODES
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


def duplicate_read(request, first_packet, length):
    address, key, _ = struct.unpack("!QII", bytes(request[BTH].payload)[:16])
    packet = request.copy()
    packet[BTH].psn = (request[BTH].psn + first_packet) % (1 << 24)
    packet[BTH].payload = Raw(struct.pack("!QII", address + first_packet * 1024, key, length))
    packet[BTH].icrc, packet["UDP"].chksum = None, 0
    return bytes(packet)


def test_a_duplicate_read_from_scapy_gets_only_what_it_asks_for(veth):
    veth.server.send_single_packets()
    veth.client.options += ["--fault", "delay=500ms"]  # so that few READs follow the first
    with Tap(veth.server) as at_server, Tap(veth.client) as at_client, veth.client.entered():
        _, client = veth.start("ib_read_bw -F -s 8192 -t 1 -n 1000 --qp-timeout 22")
        request = Ether(client.wait_until(at_server.frames, "a request")[0])
        client.kill(signal.SIGSTOP)
        assert request[BTH].opcode == READ_REQUEST
        responses = []

        def has_come(opcode):
            for header in (Ether(frame)[BTH] for frame in at_client.frames()):
                responses.append((header.opcode, (header.psn - request[BTH].psn) % (1 << 24), len(header.payload) - 4))
            return any(response[0] == opcode for response in responses)

        wait_until(lambda: has_come(READ_RESPONSE_LAST), "the first response")
        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0) as sender:
            sender.sendto(duplicate_read(request, 1, 1024 + 8), (veth.client.netdev, 0))
            sender.sendto(duplicate_read(request, 5, 100), (veth.client.netdev, 0))
        wait_until(lambda: has_come(READ_RESPONSE_ONLY), "the last duplicate's response")
    assert responses[-3:] == [(READ_RESPONSE_FIRST, 1, 1024), (READ_RESPONSE_LAST, 2, 8), (READ_RESPONSE_ONLY, 5, 100)]
