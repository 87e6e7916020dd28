"""A container that ends takes its broker along, and its peers must hear of it all the same."""
import os
import re
import signal
import socket
import time
from pathlib import Path

import pytest
from scapy.layers.inet import IP, TCP

from harness import wait_until
from harness.broker import kill_broker
from harness.cm import run_cm, start_held_connection, start_server

PROBING_TIME = 0.5  # seconds after the end of the TCP connection, by which a wrong verdict would have come


def start_container(host, command, ready):
    """The command is process 1 of a PID namespace. Returns that process's ID outside."""
    argv = ["unshare", "--pid", "--fork", "--kill-child", "uroce", "run", *host.options, *command]
    outer = host.start(argv, device=False, user=0)
    outer.wait_for(ready)
    return int(Path(f"/proc/{outer.pid}/task/{outer.pid}/children").read_text())


def tcp_sockets(host, state):
    return [line.split()[2] for line in host.admin(f"ss -Htn state {state}").splitlines()]


@pytest.mark.parametrize("ipv6", [False, True])
def test_client_hears_that_the_servers_container_was_killed(network, ipv6):
    pair = network.veth(ipv6=ipv6)
    init = start_container(pair.server, ["connections", "serve", "::", "7000"], "listening")
    client = pair.client.start(f"connections crowd {pair.address} 7000 100")
    client.wait_for("all connected")
    assert len(tcp_sockets(pair.client, "established")) == 1
    os.kill(init, signal.SIGKILL)
    client.wait_for("all disconnected")


def test_server_hears_that_a_clients_container_has_exited(veth):
    server = start_server(veth.server)
    script = f"trap exit USR1; connections hold {veth.address} 7000 & wait"
    init = start_container(veth.client, ["sh", "-c", script], "ESTABLISHED")
    server.wait_for("ESTABLISHED")
    os.kill(init, signal.SIGUSR1)
    server.wait_for("DISCONNECTED")


@pytest.mark.parametrize("where", ["same host", "another host"])
def test_only_the_ended_containers_connections_end_where_containers_share_a_network(veth, where):
    init = start_container(veth.server, ["connections", "serve", "::", "7000"], "listening")
    veth.server.start("connections serve :: 7001", user=0).wait_for("listening")
    clients = veth.server if where == "same host" else veth.client
    doomed, spared = (clients.start(f"connections hold {veth.address} {port}", user=0) for port in (7000, 7001))
    doomed.wait_for("ESTABLISHED")
    spared.wait_for("ESTABLISHED")
    os.kill(init, signal.SIGKILL)
    assert "DISCONNECTED" in doomed.finish().stdout
    assert "ESTABLISHED" in clients.run(f"connections cycle {veth.address} 7001", user=0).stdout
    assert spared.status is None


def test_nothing_else_disconnects(veth):
    """Neither a killed broker, nor a stopped process, nor silence, nor a reset of the TCP connection."""
    server = start_server(veth.server)
    held = veth.client.start(f"connections hold {veth.address} 7000", options="--log debug")
    held.wait_for("ESTABLISHED")
    kill_broker(veth.server)
    server.kill(signal.SIGSTOP)
    veth.client.drop(100, match="")
    time.sleep(PROBING_TIME)
    veth.client.admin("nft flush ruleset")
    server.kill(signal.SIGCONT)
    veth.client.run(f"connections cycle {veth.address} 7000")

    reset_idle_connection(veth)
    held.wait_for("CM MRA from")
    time.sleep(PROBING_TIME)
    assert held.status is None and server.stdout.count("DISCONNECTED") == 1


def reset_idle_connection(pair):
    """Plays a firewall that has forgotten the connection. The client's kernel gives away the sequence number."""
    local, remote = pair.client.admin("ss -Htn state established").split()[2:4]
    ports = {"sport": int(remote.split(":")[1]), "dport": int(local.split(":")[1])}
    header = IP(src=pair.server.ipv4, dst=pair.client.ipv4)
    with pair.server.entered(), socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP) as raw:
        raw.setsockopt(socket.IPPROTO_IP, socket.IP_HDRINCL, 1)
        raw.settimeout(40)
        raw.sendto(bytes(header / TCP(flags="S", **ports)), (pair.client.ipv4, 0))
        while (challenge := IP(raw.recv(1000))[TCP]).sport != ports["dport"]:
            pass
        raw.sendto(bytes(header / TCP(flags="R", seq=challenge.ack, **ports)), (pair.client.ipv4, 0))


def test_firewall_that_refuses_tcp_costs_no_connection(veth):
    veth.client.admin("nft -f -", """table inet wall {
        chain input { type filter hook input priority 0; meta l4proto tcp counter reject with tcp reset; }
    }""")
    server = start_server(veth.server)
    held = start_held_connection(veth.client, veth.address)
    wait_until(veth.client.dropped, "the refusal")
    time.sleep(PROBING_TIME)
    assert held.status is None and "DISCONNECTED" not in server.stdout


def test_listener_is_on_the_devices_address_only_and_hangs_up_on_strangers(network):
    server, client, stranger = network.bridge(3)
    start_server(server)
    held = start_held_connection(client, server.ipv4)
    assert not tcp_sockets(server, "listening")
    [listener] = tcp_sockets(client, "listening")
    address, port = listener.split(":")
    assert address == client.ipv4
    with stranger.entered(), socket.create_connection((address, int(port)), timeout=40) as connection:
        assert connection.makefile("rb").read() == b"\0"
    assert held.status is None


def test_nothing_listens_on_loopback_or_without_extensions(host, veth):
    start_server(host)
    start_held_connection(host, "127.0.0.1")
    start_server(veth.server)
    veth.client.start(f"connections hold {veth.address} 7000", options="--extensions off").wait_for("ESTABLISHED")
    for each in host, veth.server, veth.client:
        assert not tcp_sockets(each, "listening") and not tcp_sockets(each, "established")


def test_no_tcp_is_sent_to_another_adapter(with_rxe, rxe):
    run_cm(with_rxe, "rping -s -C 1", "rping -c -a {} -C 1")
    statistics = re.findall(r"^Tcp: (.*)", Path(f"/proc/{rxe.peer.pid}/net/snmp").read_text(), re.MULTILINE)
    assert dict(zip(*map(str.split, statistics)))["OutSegs"] == "0"
