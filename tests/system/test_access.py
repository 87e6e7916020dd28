"""What others can do to a process: packets on its port, and connections to its rings."""
import array
import contextlib
import fcntl
import os
import random
import re
import signal
import socket
import struct
import subprocess
import time
from pathlib import Path

import pytest

from harness import wait_until
from harness.broker import brokers
from harness.cm import connection_request
from harness.host import has_other_users
from synthetic import icrc, ip_udp

PORT = 4791
WRITE_ONLY, UD_SEND_ONLY = 0x0a, 0x64
CONTROL_INSPECT = struct.pack("Q", 1)
CONTROL_OFFER_RING = struct.pack("Q", 4)
RING_FILE_SIZE = (320 + 8 * 576) << 10
needs_two_users = pytest.mark.skipif(not has_other_users(), reason="this user namespace has one user")


def socket_at(host, address, port):
    with host.entered():
        made = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    made.bind((address, port))
    made.settimeout(40)
    return made


def send(sender, transport):
    addresses = socket.inet_aton(sender.getsockname()[0]), socket.inet_aton("127.0.0.1")
    masked = b"\xff" * 8 + ip_udp(len(transport) + 4, *addresses, 0, PORT, variant=0xffff)
    sender.sendto(transport + icrc(masked, transport), ("127.0.0.1", PORT))


def resident_kib(process):
    return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


class Target:
    """tests/programs/target.c, whose peer is 127.0.0.2."""

    def __init__(self, host):
        self.process = host.start("target", stdin=subprocess.PIPE, bufsize=0)
        self.qp, self.key, self.address = map(int, self.process.wait_for(r"qp (\d+) key (\d+) address (\d+)").groups())
        self.peer = socket_at(host, "127.0.0.2", 49152)
        self.answers = socket_at(host, "127.0.0.2", PORT)

    def send(self, transport, sender=None):
        send(sender or self.peer, transport)

    def write(self, text, pkey=0xffff, key_change=0):
        return struct.pack(">BBHIIQII", WRITE_ONLY, 0, pkey, self.qp, 1 << 31, self.address, self.key ^ key_change,
                           len(text)) + text

    def syndrome(self):
        return self.answers.recv(100)[12]

    def holds(self):
        self.process.popen.stdin.write(b"\n")
        return self.process.wait_for(r'holds "(.*)"')[1]


def test_wrong_source_pkey_or_icrc_touches_nothing(host):
    target = Target(host)
    target.send(target.write(b"evil" * 4), socket_at(host, "127.0.0.3", 49152))
    target.send(target.write(b"evil" * 4, pkey=0x8001))
    target.peer.sendto(target.write(b"evil" * 4) + bytes(4), ("127.0.0.1", PORT))
    target.send(target.write(b"good"))
    assert target.syndrome() < 0x20
    assert target.holds() == "good"


@pytest.mark.parametrize("bit", [0, 8, 31])
def test_wrong_key_touches_nothing(host, bit):
    target = Target(host)
    target.send(target.write(b"evil", key_change=1 << bit))
    assert target.syndrome() == 0x62
    assert target.holds() == ""


def test_writes_are_served_while_a_call_waits_for_the_broker(host):
    target = Target(host)
    [broker] = brokers(host)
    os.kill(broker, signal.SIGSTOP)
    target.process.popen.stdin.write(b"bind\n")
    target.process.wait_for("binding")
    # News of the interface gives the background thread work that needs the lock which that call holds.
    host.admin("ip link set lo mtu 60000")
    end = time.monotonic() + 0.5
    while time.monotonic() < end:
        target.send(target.write(b"good"))
        assert target.syndrome() < 0x20
    os.kill(broker, signal.SIGCONT)
    assert target.holds() == "good"


def test_flood_of_junk_takes_bounded_memory_and_few_words(host):
    target = Target(host)
    outsider = socket_at(host, "127.0.0.3", 49152)
    generator = random.Random(1)
    before = resident_kib(target.process)
    for count in range(30000):
        number = target.qp ^ generator.getrandbits(16) * (count % 2)
        junk = struct.pack(">BBHI", count % 251, 0, 0xffff, number) + generator.randbytes(count % 300 * 4)
        if count % 3:
            target.send(junk, outsider)
        else:
            outsider.sendto(junk[:count % 1000], ("127.0.0.1", PORT))

    # The socket may still be full, so the peer repeats its request as a real one would.
    target.answers.setblocking(False)

    def answered():
        target.send(target.write(b"good"))
        try:
            return target.syndrome() < 0x20
        except BlockingIOError:
            return False

    target.process.wait_until(answered, "an ACK")
    assert target.holds() == "good"
    assert resident_kib(target.process) <= before + 512
    assert len(target.process.stderr.splitlines()) < 100


def ring_name(host, slot):
    sockets = Path(f"/proc/{host.pid}/net/unix").read_text()
    return "\0" + re.search(rf"@(uroce/{PORT}/control/{slot}\.rings\d+)$", sockets, re.MULTILINE)[1]


def local_socket(host):
    with host.entered():
        made = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    made.settimeout(40)
    return made


def is_hung_up(connection):
    try:
        return connection.recv(1) == b""
    except ConnectionResetError:
        return True


@needs_two_users
def test_another_user_cannot_offer_a_ring(host):
    target = Target(host)
    ring = os.memfd_create("intruder", os.MFD_ALLOW_SEALING)
    os.ftruncate(ring, RING_FILE_SIZE)
    fcntl.fcntl(ring, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    with local_socket(host) as intruder:
        intruder.connect(ring_name(host, target.qp >> 16))
        try:
            intruder.sendmsg([CONTROL_OFFER_RING + bytes(48)],
                             [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [ring]))])
        except (BrokenPipeError, ConnectionResetError):
            pass
        assert is_hung_up(intruder)
    os.close(ring)
    assert "intruder" not in Path(f"/proc/{target.process.pid}/maps").read_text()


@needs_two_users
def test_another_user_who_takes_a_ring_name_is_given_no_ring(host):
    first = Target(host)
    slot = first.qp >> 16
    next_name = ring_name(host, slot).replace(f"/{slot}.", f"/{slot + 1}.")
    with local_socket(host) as impostor:
        impostor.bind(next_name)
        impostor.listen()
        assert host.run("member").stdout == f"slot {slot + 1}\n"
        with impostor.accept()[0] as connection:
            assert connection.recvmsg(100, 100)[:2] == (b"", [])


@needs_two_users
def test_every_local_socket_hangs_up_on_another_user(host):
    """`uroce stat` refuses by itself to ask another user's process, so this asks without it."""
    Target(host)
    sockets = Path(f"/proc/{host.pid}/net/unix").read_text()
    names = set(re.findall(rf"@(uroce/{PORT}/(?:broker|control)\S*)$", sockets, re.MULTILINE))
    assert len(names) == 2
    for name in names:
        with local_socket(host) as intruder:
            intruder.connect(f"\0{name}")
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                intruder.send(CONTROL_INSPECT)
            assert is_hung_up(intruder), name


def test_statistics_across_versions_are_refused_both_ways(host):
    target = host.start("target", stdin=subprocess.PIPE, user=0)
    target.wait_for("^qp")
    name = re.search(rf"@(uroce/{PORT}/control\S+)", Path(f"/proc/{host.pid}/net/unix").read_text())[1]
    other_version = struct.pack("I", 0xffffffff)
    with local_socket(host) as newer_command:
        newer_command.connect(f"\0{name}")
        newer_command.send(CONTROL_INSPECT)
        newer_command.send(other_version + bytes(8))
        reply = newer_command.recv(1000)
        assert len(reply) == len(other_version) and reply != other_version
    with local_socket(host) as newer_process:
        newer_process.bind(f"\0uroce/{PORT}/control/pid.{os.getpid()}.0")
        newer_process.listen()
        newer_process.setblocking(False)
        command = host.start("uroce stat", device=False, user=0)
        connections = []

        def answer():
            with contextlib.suppress(BlockingIOError):
                connections.append(newer_process.accept()[0])
                connections[-1].send(other_version)
            return command.status is not None
        wait_until(answer, "the command to end")
    assert "another version" in command.output


def test_process_without_our_kind_of_ring_is_reached_by_udp(host):
    """A ring's name holds its version, so to us a process of another version looks like one with --wire."""
    server = host.serve("transfer -m mixed -n 20", 18515, options="--wire")
    host.run("transfer -m mixed -n 20 127.0.0.1")
    server.finish()
    assert host.udp_datagrams() > 20


def test_flood_of_connection_requests_takes_bounded_memory_in_a_listener_that_reads_none(host):
    listener = host.start("connections ignore :: 7000")
    listener.wait_for("listening")
    peer, answers = socket_at(host, "127.0.0.2", 49152), socket_at(host, "127.0.0.2", PORT)
    header = struct.pack(">BBHII", UD_SEND_ONLY, 0, 0xffff, 1, 0)

    def flood(first, last):
        # The listener itself rejects an impossible MTU, which shows that it has seen the requests before that one.
        for number in range(first, last + 1):
            send(peer, header + connection_request(number, mtu=3 if number % 50 else 7))
            if number % 50 == 0:
                assert struct.unpack_from("!I", answers.recv(1000), 48) == (number,)
        return resident_kib(listener)

    before = flood(1, 200)
    assert flood(201, 5000) <= before + 128
