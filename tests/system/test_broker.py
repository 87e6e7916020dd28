"""The broker: how it comes and goes, and what happens when it is killed, imitated or flooded."""
import contextlib
import errno
import os
import random
import re
import signal
import socket
import struct
import subprocess
from pathlib import Path

import pytest
from scapy.contrib.roce import BTH
from scapy.layers.inet import IP, UDP

from harness import wait_until
from harness.broker import brokers, kill_broker
from harness.cm import connection_request, start_held_connection, start_server
from harness.host import has_other_users

NAME = "\0uroce/4791/broker"
# Linux counts a user's descriptors in flight on the whole machine against the sender's limit, so a test with a low
# limit needs a user that no other test has.
LONE_USER = 60000
needs_two_users = pytest.mark.skipif(not has_other_users(), reason="this user namespace has one user")


def status_of(pid):
    return dict(line.split(":\t", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines() if "\t" in line)


def stop(process):
    process.kill(signal.SIGSTOP)
    process.wait_until(lambda: status_of(process.pid)["State"].startswith("T"), "a stop")


def start_preloaded(host, command, **start):
    """Without `uroce run`, so that the library has to start the broker."""
    return host.start(["sh", "-c", f'eval "$(uroce env --wire)" && exec {command}'], device=False, **start)


def start_member(host, prefix="", **start):
    return start_preloaded(host, f"{prefix} member", stdin=subprocess.PIPE, **start)


def slot_of(member):
    return int(member.wait_for(r"^slot (\d+)")[1])


def release(member):
    member.popen.stdin.close()
    return member.finish()


def refusal(host, **start):
    """The one line that the library gives when it cannot join. `uroce run` would forestall some of them."""
    process = host.run(["sh", "-c", 'eval "$(uroce env --port 4792)"; UROCE_PORT=4791 exec member'], device=False,
                       status=None, **start)
    [line] = [line for line in process.stderr.splitlines() if line.startswith("uroce:")]
    assert process.status != 0
    return line


def open_socket(host, family, kind):
    with host.entered():
        return socket.socket(family, kind)


@pytest.mark.parametrize("starter", ["", "uroce run"])
def test_broker_inherits_nothing_and_leaves_by_itself(host, starter):
    member = start_member(host, f"taskset 1 sh -c 'trap \"\" TERM; exec 7</dev/zero; exec {starter} $0'")
    slot_of(member)
    [broker] = brokers(host)
    status, folder = status_of(broker), Path(f"/proc/{broker}")
    assert os.getsid(broker) == broker and int(status["PPid"]) != member.pid
    assert int(status["SigBlk"], 16) == int(status["SigIgn"], 16) & 0x7fffffff == 0
    assert os.sched_getaffinity(broker) >= os.sched_getaffinity(0)
    assert os.readlink(folder / "cwd") == "/"
    assert b"LD_PRELOAD" not in (folder / "environ").read_bytes()
    files = {path for path in map(os.readlink, (folder / "fd").iterdir()) if path[0] == "/"}
    assert files - {"/memfd:uroce-acks (deleted)"} == {"/dev/null"}
    release(member)
    wait_until(lambda: not host.pids(), "the broker to leave")


def test_slots_take_turns_among_a_few(host):
    slots = [slot_of(host.run("member")) for _ in range(12)]
    assert max(slots) <= 9 and all(a != b for a, b in zip(slots, slots[1:]))


def test_every_slot_works_under_a_low_descriptor_limit_and_survives_the_broker(host):
    members = [start_member(host, "prlimit --nofile=1024", user=LONE_USER) for _ in range(254)]
    assert sorted(map(slot_of, members)) == list(range(1, 255))
    assert "254 processes" in refusal(host, user=LONE_USER)
    kill_broker(host)
    assert "254 processes" in refusal(host, user=LONE_USER)
    for member in members:
        release(member)


@needs_two_users
@pytest.mark.parametrize("limit", [30, 31, 32])
def test_broker_that_runs_out_of_descriptors_says_so_and_goes_on(host, limit):
    """Each limit stops a different step of joining."""
    user = LONE_USER + limit
    server = start_preloaded(host, f"prlimit --nofile={limit} connections serve 127.0.0.1 7000", user=user)
    server.wait_for("listening")
    held = host.start("connections hold 127.0.0.1 7000", user=user)
    held.wait_for("ESTABLISHED")
    before, members = brokers(host), []
    for _ in range(limit):
        member = start_member(host, user=user)
        member.wait_for("^slot|^uroce:")
        if member.stderr:
            break
        members.append(member)
    assert members and "broker of port 4791 is out of descriptors" in member.stderr
    member.popen.stdin.close()
    member.finish(status=None)

    for member in members:
        release(member)
    assert "ESTABLISHED" in host.run("connections cycle 127.0.0.1 7000", user=user).stdout
    assert held.status is None and brokers(host) == before
    server.kill()
    assert "DISCONNECTED" in held.finish().stdout


def test_broker_that_runs_out_of_memory_refuses_ports_and_goes_on(host):
    server = start_server(host)
    held = start_held_connection(host, "127.0.0.1")
    [broker] = brokers(host)
    used = int(status_of(broker)["VmData"].split()[0]) * 1024
    host.run(f"prlimit --pid {broker} --data={used}", device=False)
    hoarder = host.start("connections hoard 127.0.0.1 0")
    assert hoarder.wait_for("refused: (.*)\n")[1] == os.strerror(errno.ENOMEM)
    server.kill()
    assert "DISCONNECTED" in held.finish().stdout
    hoarder.kill()
    start_server(host)
    assert "ESTABLISHED" in host.run("connections cycle 127.0.0.1 7000").stdout
    assert brokers(host) == [broker]


def test_broker_that_cannot_be_started_is_explained(host):
    process = start_preloaded(host, "refuse clone member").finish(status=None)
    assert process.status == 1 and re.search("cannot start the broker.*not permitted", process.stderr)
    host.run("member")


def test_broker_waits_for_a_slow_starter(host):
    """The starter is held up for longer than a broker without clients stays, as under valgrind on busy cores."""
    process = start_preloaded(host, "strace -e trace=clone -e inject=clone:delay_exit=2500ms member").finish()
    assert len(re.findall("CLONE_VFORK.*DELAYED", process.stderr)) == 1


def test_broker_is_not_blamed_for_the_time_that_a_process_was_stopped(host):
    """It is held before its first request for longer than it waits for an answer."""
    strace = "strace -e trace=sendmsg,connect"
    slot_of(start_member(host))  # keeps the broker, so that both runs make the same calls
    netlink_queries = host.run(f"{strace} member").stderr.partition("connect(")[0].count("sendmsg(")
    process = host.run(f"{strace} -e inject=sendmsg:delay_enter=15500ms:when={netlink_queries + 1} member")
    assert re.search(r"connect\((\d+), .*/broker.*\nsendmsg\(\1, .*DELAYED", process.stderr)


def test_killed_broker_is_replaced_and_forgets_nothing(veth):
    server = start_server(veth.server)
    held = start_held_connection(veth.client, veth.address)
    for _ in range(2):
        kill_broker(veth.server)
        assert "rdma_bind_addr" in veth.server.run("connections serve :: 7000", status=None).stderr
    assert "ESTABLISHED" in veth.client.run(f"connections cycle {veth.address} 7000").stdout
    assert held.status is None
    server.kill()
    assert "DISCONNECTED" in held.finish().stdout


def test_listener_that_had_no_descriptors_when_the_broker_was_killed_comes_back(host):
    server = start_server(host)
    host.run(f"prlimit --pid {server.pid} --nofile=0:", device=False)
    kill_broker(host)
    server.wait_for("Too many open files")
    host.run(f"prlimit --pid {server.pid} --nofile=1024:", device=False)
    wait_until(lambda: brokers(host), "the listener to rejoin")
    assert "ESTABLISHED" in host.run("connections cycle 127.0.0.1 7000").stdout


def test_listener_that_cannot_start_a_broker_joins_the_next_one(host):
    member = start_member(host)
    slot_of(member)
    server = host.start("refuse dup3 connections serve :: 7000")
    server.wait_for("listening")
    release(member)
    kill_broker(host)
    server.wait_for("cannot start the broker")
    assert "ESTABLISHED" in host.run("connections cycle 127.0.0.1 7000").stdout
    assert len(server.stderr.splitlines()) == 1


def test_neighbour_that_dies_with_the_broker_is_reported(host):
    server = start_server(host)
    held = start_held_connection(host, "127.0.0.1")
    stop(server)
    kill_broker(host)
    server.kill()
    assert "DISCONNECTED" in held.finish().stdout


def test_stopped_process_hears_of_a_dead_neighbour_whose_slot_has_a_new_owner(host):
    server = start_server(host)
    held = start_held_connection(host, "127.0.0.1")
    slot_of(start_member(host))
    stop(held)
    stop(server)
    kill_broker(host)
    server.kill()
    while slot_of(member := start_member(host)) != 1:
        release(member)
    held.kill(signal.SIGCONT)
    assert "DISCONNECTED" in held.finish().stdout


def test_stopped_process_hears_of_more_dead_connections_than_its_channel_holds(host):
    server = start_server(host)
    stopped = host.start("connections crowd 127.0.0.1 7000 5000")
    stopped.wait_for("all connected")
    witness = host.start("connections crowd 127.0.0.1 7000 1", options="--log debug")
    server.wait_until(lambda: server.stdout.count("ESTABLISHED") == 5001, "every connection")
    stop(stopped)
    server.kill()
    witness.wait_until(lambda: witness.stderr.count("CM DREQ from") == 7, "the broker's last attempt")
    stopped.kill(signal.SIGCONT)
    stopped.wait_for("all disconnected")


def test_stopped_process_keeps_its_slot_when_the_broker_is_killed(host):
    stopped = start_member(host)
    slot = slot_of(stopped)
    running = start_member(host)
    slot_of(running)
    stop(stopped)
    kill_broker(host)
    assert slot not in [slot_of(host.run("member", options="--wire")) for _ in range(10)]

    stop(running)
    kill_broker(host)
    assert "are stopped" in host.run("member", status=None).stderr
    for member in stopped, running:
        member.kill(signal.SIGCONT)
        release(member)


def test_stopped_listener_keeps_its_port_when_the_broker_is_killed(host):
    server = start_server(host)
    slot_of(start_member(host))
    stop(server)
    kill_broker(host)
    assert "in use" in host.run("connections serve :: 7000", status=None).stderr
    client = host.start("connections cycle 127.0.0.1 7000", options="--log debug")
    client.wait_for(r"(?s)(CM REQ to.*){3}")
    server.kill(signal.SIGCONT)
    assert "ESTABLISHED" in client.finish().stdout


def test_ephemeral_port_of_a_stopped_listener_is_not_chosen_when_the_broker_is_killed(host):
    server = start_server(host, port=40000)
    slot_of(start_member(host))
    stop(server)
    kill_broker(host)
    assert host.start("connections hoard 127.0.0.1 0").wait_for(r"^(\d+) ports")[1] == "28231"


@pytest.mark.parametrize("shared", [False, True])
def test_port_held_by_another_program_is_explained(host, shared):
    with open_socket(host, socket.AF_INET, socket.SOCK_DGRAM) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
        holder.bind(("127.0.0.1", 4791))
        assert re.search("4791.*another program.*--port", refusal(host, user=0))
        host.run("member", options="--port 4792", user=0)


@needs_two_users
def test_another_user_is_refused_until_the_broker_is_idle(host):
    member = start_member(host)
    slot_of(member)
    assert "user 65534" in refusal(host, user=1)
    with open_socket(host, socket.AF_UNIX, socket.SOCK_SEQPACKET) as intruder:
        intruder.connect(NAME)
        assert intruder.recv(1) == b""
    release(member)
    host.run("member", user=1)


@needs_two_users
def test_users_whose_namespaces_give_them_one_id_are_told_apart(host):
    if host.run("unshare --user true", device=False, status=None).status:
        pytest.skip("this machine gives ordinary users no namespaces")
    member = start_member(host, "unshare --user", user=1)
    slot_of(member)
    host.run("unshare --user member", user=1)
    stranger = host.run("unshare --user uroce run member", device=False, user=2, status=None)
    assert stranger.status != 0 and "belongs to user" in stranger.stderr
    release(member)


@needs_two_users
def test_impostor_is_told_nothing(host):
    with open_socket(host, socket.AF_UNIX, socket.SOCK_SEQPACKET) as impostor:
        impostor.bind(NAME)
        impostor.listen(1000)
        assert "user 0" in refusal(host)
        with impostor.accept()[0] as connection:
            assert connection.recv(1) == b""


def test_broker_of_another_version_is_explained(host):
    with open_socket(host, socket.AF_UNIX, socket.SOCK_SEQPACKET) as other:
        other.bind(NAME)
        other.listen(1000)
        other.setblocking(False)
        member = host.start("member", user=0)

        def answer():
            with contextlib.suppress(OSError), other.accept()[0] as connection:
                connection.recv(1000)
                connection.send(struct.pack("I", 0xffff))
            return member.status is not None
        wait_until(answer, "the program to give up")
    assert "another version" in member.stderr


def test_client_of_another_version_is_told_ours_and_harms_no_other(host):
    member = start_member(host, user=0)
    slot_of(member)
    with open_socket(host, socket.AF_UNIX, socket.SOCK_SEQPACKET) as newer:
        newer.connect(NAME)
        newer.send(struct.pack("I", 0xffff) + bytes(2000))
        assert 0 < struct.unpack_from("I", newer.recv(1000))[0] < 0xffff
        assert newer.recv(1) == b""
    release(member)


def test_junk_from_a_client_harms_no_other(host):
    member = start_member(host, user=0)
    slot_of(member)
    before, generator = brokers(host), random.Random(1)
    with open_socket(host, socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
        client.connect(NAME)
        client.send(b"?")
        model = client.recv(1000)  # a refusal, which has the version and the size of a message
    with open_socket(host, socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
        client.connect(NAME)
        for count in range(1000):
            client.send(model[:4] + struct.pack("I", count % 13) + generator.randbytes(len(model) - 8))
    host.run("member", user=0)
    assert brokers(host) == before
    release(member)


def request_from(port, number):
    """A REQ from 127.0.0.2 for RDMA port 7000, with Scapy's ICRC."""
    headers = IP(src="127.0.0.2", dst="127.0.0.1", id=0, flags="DF") / UDP(sport=port, dport=4791)
    return bytes(headers / BTH(opcode=0x64, dqpn=1) / connection_request(number))[28:]


def test_flood_takes_bounded_memory_and_a_bad_icrc_is_ignored(host):
    server = start_server(host)
    [broker] = brokers(host)
    generator = random.Random(1)
    with open_socket(host, socket.AF_INET, socket.SOCK_DGRAM) as sender:
        sender.bind(("127.0.0.2", 4791))
        sender.settimeout(40)
        requests = [request_from(4791, number) for number in range(1, 201)]
        sender.sendto(requests[1][:-4] + bytes(4), ("127.0.0.1", 4791))
        sender.sendto(requests[0], ("127.0.0.1", 4791))
        reply = sender.recv(1000)
        assert struct.unpack_from("!H", reply, 36) == (0x13,) and struct.unpack_from("!I", reply, 48) == (1,)

        stop(server)
        before = int(status_of(broker)["RssAnon"].split()[0])
        for count in range(30000):
            junk = bytes(6) + generator.randbytes(count % 300)
            sender.sendto(requests[count % 200] if count % 3 else junk, ("127.0.0.1", 4791))
    assert "REJECTED 8" in host.run("connections hold 127.0.0.1 7001").stdout
    assert int(status_of(broker)["RssAnon"].split()[0]) <= before + 256
    server.kill(signal.SIGCONT)
    assert "ESTABLISHED" in host.run("connections cycle 127.0.0.1 7000").stdout


def test_tentative_address_is_no_obstacle(veth):
    veth.server.admin("sysctl -w net.ipv6.conf.net0.dad_transmits=100")
    veth.server.admin("ip address add fd77::99/64 dev net0")
    assert not veth.server.run("member", options="--wire").stderr


def test_host_without_ipv6(host):
    host.admin("sysctl -w net.ipv6.conf.lo.disable_ipv6=1")
    host.run("connections parameters")


def test_user_namespace(host):
    script = "ip link set lo up && uroce run --wire connections parameters"
    if host.run("unshare --user --map-root-user true", device=False, status=None).status:
        pytest.skip("this machine gives ordinary users no namespaces")
    host.run(["unshare", "--user", "--map-root-user", "--net", "sh", "-c", script], device=False)


def test_nothing_is_left_in_files_after_sigkill(host):
    host.admin("mount -t tmpfs none /dev/shm")
    server = start_server(host)
    held = start_held_connection(host, "127.0.0.1")
    for pid in host.pids():
        opened = [os.readlink(link) for link in Path(f"/proc/{pid}/fd").iterdir() if int(link.name) > 2]
        assert not [path for path in opened if path.startswith(("/tmp", "/dev/shm", "/run", "/var"))]
    for pid in *brokers(host), server.pid, held.pid:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not host.pids(), "everything to end")
    assert not host.admin("ls -A /dev/shm")
    assert "uroce" not in Path(f"/proc/{host.pid}/net/unix").read_text()
    assert not host.admin("ss -Huan")
