"""uroce doctor, on one host and between two."""
import re
import socket

import pytest


def doctor(host, arguments="", status=0, **run):
    """The findings, as subject: (verdict, text)."""
    lines = host.run(f"uroce doctor {arguments}", device=False, status=status, **run).stdout.splitlines()
    return {subject: (verdict, text) for verdict, subject, text in (line.split(None, 2) for line in lines)}


def listen(host):
    """An empty variable counts as unset, so this takes every interface."""
    host.start("uroce doctor --listen", device=False, env={"UROCE_NETDEV": ""}).wait_for("Listening")


def test_a_healthy_machine(host):
    found = doctor(host, env={"UROCE_RCVBUF": "100000"})
    assert set(found) == {"interface", "MTU", "port", "buffers", "rdma-core", "transfer", "rdma_cm"}
    assert found["transfer"][0] == found["rdma_cm"][0] == "ok" and re.match(r"version \d+", found["rdma-core"][1])
    assert found["buffers"][0] == "note" and "rmem_max" in found["buffers"][1]


def test_a_sick_machine(host):
    with host.entered(), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as holder:
        holder.bind(("127.0.0.1", 4791))
        assert doctor(host, status=1)["port"][0] == "FAIL"
    host.admin("ip link set lo down")
    assert "ip link set lo up" in doctor(host, status=1)["interface"][1]


@pytest.mark.parametrize("ipv6, mtu, rdma_mtu", [(False, 1500, 1024), (True, 9000, 4096)])
def test_a_clear_path(network, ipv6, mtu, rdma_mtu):
    pair = network.veth(mtu, ipv6)
    listen(pair.server)
    found = doctor(pair.client, pair.address)
    assert "--netdev net0" in found["route"][1] and f"RDMA MTU of {rdma_mtu}" in found["MTU"][1]


def test_a_closed_or_blocked_port(veth):
    assert "no route" in doctor(veth.client, "10.78.0.1", status=1)["route"][1]
    assert "start 'uroce doctor --listen'" in doctor(veth.client, veth.address, status=1)["port"][1]
    listen(veth.server)
    veth.server.drop(100)
    found = doctor(veth.client, veth.address, status=1)
    assert "UDP port 4791 is blocked" in found["port"][1] and "MTU" not in found


def test_a_narrow_path(network):
    switch = network.switch()
    server, client = (network.plug(switch, number, mtu=9000) for number in (1, 2))
    switch.admin("ip link set port1 mtu 1500")
    listen(server)
    found = doctor(client, server.ipv4, status=1)
    assert found["port"][0] == "ok"
    # A veth leaves room for a VLAN tag.
    assert re.search("too small: it carries 150[04] bytes, but net0 has MTU 9000", found["MTU"][1])
