"""Routers, rails and changing addresses, judged by what the interfaces carry."""
import pytest
from scapy.layers.inet import IP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether

from harness import Pair
from harness.tap import Tap

both_versions = pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])


def hop_limits(tap):
    packets = map(Ether, tap.frames())
    return {packet[IP].ttl if IP in packet else packet[IPv6].hlim for packet in packets}


def rping(pair):
    server = pair.server.start(f"rping -s -a {pair.address} -C 2 -V")
    server.wait_until(lambda: pair.server.listens_for_rdma(7174), "a listener")
    pair.client.run(f"rping -c -a {pair.address} -C 2 -V -I {pair.address_of(pair.client)}")
    server.finish()


def routed(network, ipv6):
    """A server at 10.77.0.1 and a client at 10.78.0.2, with a router between them."""
    near, client = network.veth(ipv6=ipv6), network.host("--netdev net0")
    server, router = near.server, near.client
    network.cable(router, "net1", ["10.78.0.1/24", "fd78::1/64"], client, "net0", ["10.78.0.2/24", "fd78::2/64"])
    client.netdev, client.ipv4, client.ipv6 = "net0", "10.78.0.2", "fd78::2"
    for netdev in ("net0", "net1"):  # it looks for the next hop from a link-local address
        router.admin(f"ip address add fe80::1/64 dev {netdev} nodad")
    router.admin("sysctl net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1")
    server.admin("ip -batch -", "route add default via 10.77.0.2\nroute add ::/0 via fd77::2\n")
    client.admin("ip -batch -", "route add default via 10.78.0.1 hoplimit 9\nroute add ::/0 via fd78::1 hoplimit 9\n")
    server.admin("sysctl net.ipv4.ip_default_ttl=33 net.ipv6.conf.net0.hop_limit=33")
    return Pair(server, client, ipv6)


@both_versions
@pytest.mark.parametrize("program", ["ibv_rc_pingpong", "ibv_ud_pingpong", "rping"])
def test_the_hop_limit_is_the_routes_or_else_the_hosts(network, ipv6, program):
    pair = routed(network, ipv6)
    with Tap(pair.server) as at_server, Tap(pair.client) as at_client:
        if program == "rping":
            rping(pair)
        else:
            pair.run(f"{program} -g {{gid}} -n 5 -s 512")  # it asks for a hop limit of 1
        assert hop_limits(at_server) == {9 - 1}
        assert hop_limits(at_client) == {33 - 1}


def second_rail(network, ipv6, metric=0):
    """Two hosts with two cables on one subnet. The pair's addresses and only device are the second cable's."""
    pair = network.veth(ipv6=ipv6)
    suffix = f" metric {metric}" if metric else ""
    network.cable(pair.server, "net1", [f"10.77.0.11/24{suffix}", f"fd77::11/64{suffix}"],
                  pair.client, "net1", [f"10.77.0.12/24{suffix}", f"fd77::12/64{suffix}"])
    for host, number in ((pair.server, 11), (pair.client, 12)):
        host.options = ["--netdev", "net1"]
        host.netdev, host.ipv4, host.ipv6 = "net1", f"10.77.0.{number}", f"fd77::{number}"
    return Pair(pair.server, pair.client, ipv6)


@both_versions
@pytest.mark.parametrize("metric", [0, 2000])
def test_a_device_keeps_to_its_own_rail(network, ipv6, metric):
    pair = second_rail(network, ipv6, metric)
    with Tap(pair.server, "net0") as there, Tap(pair.client, "net0") as back, Tap(pair.server) as own:
        pair.run("transfer -g {gid} -n 2 -m mixed,ud")
        rping(pair)
        refused = pair.client.run(f"rping -c -a {pair.address} -I {pair.address_of(pair.client)}", status=None)
        assert "REJECTED" in refused.output, "the server's broker answers for a port that nobody listens on"
        assert own.frames() and not there.frames() and not back.frames()


@both_versions
def test_a_device_whose_interface_has_no_route_uses_another(network, ipv6):
    pair = network.veth(ipv6=ipv6)
    network.cable(pair.client, "net1", ["10.78.0.2/24", "fd78::2/64"], network.host(), "net0", [])
    pair.client.admin("ip address add fe80::2/64 dev net0 nodad")
    pair.client.options = ["--netdev", "net1"]
    pair.client.ipv4, pair.client.ipv6 = "10.78.0.2", "fd78::2"
    pair.server.admin("ip -batch -", "route add default via 10.77.0.2\nroute add ::/0 via fd77::2\n")
    pair.run("ibv_rc_pingpong -g {gid} -n 5")


def test_two_devices_of_one_host_on_one_subnet_reach_each_other(network):
    host = second_rail(network, False).server
    host.options = ["--wire", "--netdev", "net0,net1"]
    Pair(host, host).run("ibv_rc_pingpong -d uroce0 -g 0 -n 5", "ibv_rc_pingpong -d uroce1 -g 0 -n 5")


def watch_gids(host):
    """Returns a function that changes the addresses, and waits until a running program has the given table."""
    program = host.start("gids")

    def expect(change, table):
        if change:
            host.admin(f"ip address {change} dev net0")
        program.wait_until(lambda: program.stdout.replace("::ffff:", "").splitlines()[-1:] == [f"{table} "], table)
    return expect


def test_a_gid_keeps_its_index_while_its_address_exists(veth):
    expect = watch_gids(veth.server)
    first = "2=10.77.0.1 3=10.77.0.1"
    expect(None, f"0=10.77.0.1 1=fd77::1 {first}")
    expect("add 10.88.0.1/24", f"0=10.77.0.1 1=fd77::1 {first} 4=10.88.0.1")
    expect("del 10.77.0.1/24", "1=fd77::1 4=10.88.0.1")
    expect("del fd77::1/64", "4=10.88.0.1")
    expect("add fd77::1/64 nodad", "1=fd77::1 4=10.88.0.1")
    expect("add 10.99.0.1/24", "0=10.99.0.1 1=fd77::1 2=10.99.0.1 3=10.99.0.1 4=10.88.0.1")


def test_a_link_local_peer_of_a_device_with_other_addresses_is_explained(veth):
    veth.client.admin("ip address add fe80::2/64 dev net0 nodad")
    output = veth.client.run("rping -c -a fe80::1%net0", status=None).output
    assert "cannot reach fe80::1: the device of net0 has no GID for it" in output and "add --netdev" not in output


def test_a_link_local_gid_stays_when_another_address_comes(network):
    host = network.host("--netdev net0")
    network.cable(host, "net0", ["fe80::1/64"], network.host(), "net0", [])
    expect = watch_gids(host)
    table = "0=fe80::1 1=fe80::1 2=fe80::1 3=fe80::1"
    expect(None, table)
    expect("add 10.88.0.1/24", f"{table} 4=10.88.0.1")


@pytest.mark.parametrize("index", [1, 3])
def test_the_indexes_that_scripts_assume_work_with_one_address(veth, index):
    for host in (veth.server, veth.client):
        host.admin("ip -6 address flush dev net0")
    veth.run(f"ibv_rc_pingpong -g {index} -n 5")


@pytest.mark.parametrize("own, peers, advice", [
    (5, 5, "index that the program read is empty; indexes in use on uroce0"),
    (0, 5, "peer may have chosen an empty GID index (indexes in use on uroce0"),
    (5, 0, "that GID index of uroce0 is empty; indexes in use"),
], ids=["both", "peer", "own"])
def test_an_empty_gid_index_is_named_with_those_in_use(veth, own, peers, advice):
    server, _ = veth.start(f"ibv_rc_pingpong -g {own}", f"ibv_rc_pingpong -g {peers}")
    assert f"{advice}: 0 to 3" in server.finish(1).stderr
    assert "add --link ib" not in server.stderr
