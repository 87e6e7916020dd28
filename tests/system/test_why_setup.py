"""What is wrong with the set-up between two hosts is said soon and once: silence, loopback addresses and NAT."""
import re
import socket
import struct

import pytest

from harness import Pair
from harness.cm import serve_cm

SOON = 10  # seconds; far below the minute that a connect takes to fail
RETRIES_EXCEEDED = "failed with IBV_WC_RETRY_EXC_ERR: "


def messages(process):
    return re.findall(r"uroce: .*", process.stderr)


def without_netdev(*hosts):
    for host in hosts:
        host.options = []


def test_an_unanswered_connect_is_explained_once(veth):
    clients = [veth.client.start(command.format(veth.address))
               for command in ("rping -c -a {}", "udaddy -s {}", "ucmatose -c 20 -s {}")]
    for client in clients:
        client.wait_for(r"rdma_connect to port \d+ of 10\.77\.0\.1 has had no answer .* --netdev .* 4791", SOON)
    for client in clients:
        assert len(messages(client)) == 1 and client.status is None


@pytest.mark.parametrize("options", ["", "--wire", "--link ib"])
@pytest.mark.parametrize("program", ["ibv_rc_pingpong", "ibv_uc_pingpong", "ibv_ud_pingpong -s 512"])
def test_two_hosts_without_netdev(veth, program, options):
    without_netdev(veth.server, veth.client)
    _, client = veth.start(program if "ib" in options else f"{program} -g 0", options=options)
    client.wait_for(r"uroce: .* If the peer is on another host, .*--netdev net0", SOON)
    assert len(messages(client)) == 1


def test_a_datagram_for_a_slot_that_this_host_lacks(veth):
    without_netdev(veth.server, veth.client)
    veth.server.serve("ibv_rc_pingpong -g 0 -p 18000", 18000)
    _, client = veth.start("ibv_ud_pingpong -g 0")
    lost = client.wait_for(r"QP 0x(\w+)\w{4}: its message to QP 0x(\w+)\w{4} .* is lost.*--netdev net0", SOON)
    assert lost[1] != lost[2]


@pytest.mark.parametrize("options", ["-g 0", "-g 0 --wire", "--link ib"])
@pytest.mark.parametrize("lacking", ["server", "client"])
def test_the_sender_names_netdev_if_one_host_lacks_it(veth, lacking, options):
    without_netdev(getattr(veth, lacking))
    gid, options = ("-g 0", options[5:]) if "-g" in options else ("", options)
    _, client = veth.start(f"ibv_rc_pingpong -m 1024 {gid}", options=options)
    client.finish(1)
    assert re.search(RETRIES_EXCEEDED + ".*--netdev net0", client.stderr)


@pytest.mark.parametrize("program", ["ibv_rc_pingpong -m 1024", "ibv_uc_pingpong -m 1024", "ibv_ud_pingpong -s 512"])
def test_the_host_that_lacks_netdev_says_so_before_it_sends(veth, program):
    without_netdev(veth.server)
    server, client = veth.start(f"{program} -g 0")
    client.wait_for("If the peer is on another host.*--netdev", SOON)
    server.wait_for(r"10\.77\.0\.2 is not on this host.* loopback GID 127\.0\.0\.1.*--netdev net0", SOON)
    assert len(messages(server)) == 1


def test_retries_exceeded_repeats_a_packet_that_does_not_fit(veth):
    _, client = veth.start("ibv_rc_pingpong -g 0 -m 4096", options="--extensions off")
    first, last = messages(client.finish(1))
    assert "does not fit the path" in first and last.endswith(RETRIES_EXCEEDED + first.removeprefix("uroce: "))


def test_a_missing_qp_does_not_blame_netdev_on_a_host_without_a_network(host):
    assert "--netdev" not in host.run("mistakes no-such-qp").stderr


@pytest.mark.parametrize("options", ["", "--wire"])
def test_loopback_on_a_host_with_a_network_is_quiet(veth, options):
    without_netdev(veth.server)
    pair = Pair(veth.server, veth.server)
    for program in ("ibv_uc_pingpong", "ibv_ud_pingpong"):
        for process in pair.run(f"{program} -g 0 -n 5", options=options):
            assert messages(process) == []


def translate(host, hook, rule, chain_type="nat"):
    chain = f"chain {hook} {{ type {chain_type} hook {hook} priority -100; {rule}; }}"
    host.admin("nft -f -", f"table inet nat {{ {chain}; }}")


@pytest.fixture
def behind_nat(veth):
    """The client's RoCE packets leave with another address than its GID."""
    veth.client.admin("ip -batch -", "address add 10.77.0.9/24 dev net0\naddress add fd77::9/64 dev net0 nodad\n")
    translate(veth.client, "postrouting", "udp dport 4791 snat ip to 10.77.0.9; udp dport 4791 snat ip6 to fd77::9")
    return veth


@pytest.mark.parametrize("ipv6, sender", [(False, "10.77.0.9"), (True, "fd77::9")])
def test_nat_is_found_from_bad_icrcs(behind_nat, ipv6, sender):
    server, client = Pair(behind_nat.server, behind_nat.client, ipv6).start("ibv_rc_pingpong -g {gid}")
    client.finish(1)
    assert len(messages(server)) == 1
    assert re.search(f"packets from {sender} are dropped for a bad ICRC.* RoCE cannot cross NAT", server.stderr)


@pytest.mark.parametrize("server_command, client_command", [("rping -s", "rping -c -a"), ("udaddy", "udaddy -s")])
def test_a_listener_hears_of_nat(behind_nat, server_command, client_command):
    server = serve_cm(behind_nat.server, server_command)
    client = behind_nat.client.start(f"{client_command} {behind_nat.address}")
    client.wait_for("has had no answer .* NAT", SOON)
    server.wait_for(r"packets from 10\.77\.0\.9 are dropped for a bad ICRC", SOON)
    assert server.stderr.count("NAT") == 1 and server.status is None


@pytest.mark.parametrize("rewrite, sender", [("udp sport set 5000", "10.77.0.2"),
                                             ("ip saddr set 10.77.0.9", "10.77.0.9")])
def test_retries_exceeded_repeats_nat(veth, rewrite, sender):
    """Both ends send, and connection tracking would leave the client's packets alone if the server's came first."""
    translate(veth.client, "postrouting", f"udp dport 4791 {rewrite}", chain_type="filter")
    server, _ = veth.start("ib_write_bw -F -b -n 100 -x 0")
    server.wait_for(rf"at 10\.77\.0\.2 {RETRIES_EXCEEDED}packets from {sender} .* NAT", SOON)


def test_retries_exceeded_repeats_the_link_format(veth):
    veth.server.options += ["--link", "ib"]
    for process in veth.start("ib_write_bw -F -b -n 100 -x 0"):
        process.wait_for(RETRIES_EXCEEDED + "cannot take packets from .* Give both the same", SOON)


@pytest.mark.parametrize("program", ["ibv_rc_pingpong -g 0 -s 1", "ibv_rc_pingpong -g 0"])
def test_damage_is_not_nat(veth, program):
    veth.client.options += ["--fault", "corrupt=100%"]
    server, client = veth.start(program)
    client.finish(1)
    assert messages(server) == [] and "NAT" not in client.stderr


def doctor(host, address, status):
    lines = host.run(f"uroce doctor {address}", device=False, status=status).stdout.splitlines()
    return {subject: (verdict, text) for verdict, subject, text in (line.split(None, 2) for line in lines)}


def listen(host):
    listener = host.start("uroce doctor --listen", device=False)
    listener.wait_for("Listening")
    return listener


@pytest.mark.parametrize("hook, rule, address, arrival", [
    ("postrouting", "snat ip to 10.77.0.9", "10.77.0.1", "from 10.77.0.9 port 4791 to 10.77.0.1"),
    ("postrouting", "udp dport 4791 masquerade to :5000", "fd77::1", "port 5000 to fd77::1"),
    ("output", "dnat ip to 10.77.0.1", "10.77.0.50", "from 10.77.0.2 port 4791 to 10.77.0.1")])
def test_doctor_finds_nat_at_both_ends(veth, hook, rule, address, arrival):
    veth.client.admin("ip address add 10.77.0.9/24 dev net0")
    translate(veth.client, hook, rule)
    listener = listen(veth.server)
    verdict, text = doctor(veth.client, address, status=1)["endpoints"]
    assert verdict == "FAIL" and "NAT" in text and arrival in text.split("arrives")[1]
    assert listener.stdout.count(text) == 1


def test_doctor_finds_no_nat_on_a_cable(veth):
    listener = listen(veth.server)
    assert doctor(veth.client, veth.address, status=0)["endpoints"][0] == "ok"
    assert "NAT" not in listener.stdout


def test_doctor_answers_an_older_prober(veth):
    listen(veth.server)
    with veth.client.entered(), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as prober:
        prober.settimeout(SOON)
        prober.sendto(struct.pack("72s", b"uroce doctor?"), (veth.address, 4791))
        assert prober.recv(100) == struct.pack("72s", b"uroce doctor!")


OLDER_LISTENER = """
import socket
listener = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
listener.bind(("10.77.0.1", 4791))
print("Listening", flush=True)
while True:
    probe, sender = listener.recvfrom(9000)
    listener.sendto(probe.replace(b"?", b"!", 1), sender)
"""


def test_doctor_probes_an_older_listener(veth):
    veth.server.start(["/usr/bin/python3", "-c", OLDER_LISTENER], device=False).wait_for("Listening")
    found = doctor(veth.client, veth.address, status=0)
    assert found["endpoints"][0] == "note" and found["MTU"][0] == "ok"
