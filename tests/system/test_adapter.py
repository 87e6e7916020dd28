"""--adapter: names, GIDs, limits, features and routes. The figures are from the drivers, not from our table."""
import ipaddress
import json
import re

import pytest

from harness import Pair
from harness.cm import run_cm

NAMES = {"connectx": "mlx5_0", "e810": "irdma0", "thor": "bnxt_re0", "rxe": "rxe0", "portable": "uroce0"}
IPV4_INDEX = {"connectx": 3, "e810": 1, "thor": 3, "rxe": 1, "portable": 1}
OURS = 0x027572
LIMITS = {
    "vendor_id": (OURS, 0x8086, 0x14e4, 0xffffff, OURS),
    "max_qp_wr": (32768, 4063, 32768, 1 << 20, 4063),
    "max_sge": (30, 13, 6, 32, 6),
    "max_cqe": (4194303, 1048574, 1048575, 32767, 32767),
    "max_qp_rd_atom": (16, 127, 126, 128, 16),
    "max_qp_init_rd_atom": (16, 255, 126, 128, 16),
    "max_mr_size": (2 ** 64 - 1, 1 << 45, 1 << 39, 2 ** 64 - 1, 1 << 39),
    "max_srq_sge": (31, 0, 6, 27, 6),
    "max_mcast_qp_attach": (256, 8, 0, 56, 8),
    "atomic_cap": (1, 0, 2, 1, 1),
    "max_dm_size": (128 << 10, 0, 0, 0, 0),
    "general_caps": (3, 0, 0, 0, 0),
    "max_msg_sz": (1 << 30, 2 ** 31 - 1, 1 << 30, 1 << 31, 1 << 30),
    "gid_tbl_len": (16, 32, 256, 1024, 16),
}


def ask(host, adapter, question, **start):
    """The answer, which is an errno's name after a refusal, and what uroce said."""
    result = host.run(f"imitation {question}", options=f"--adapter {adapter}", status=None, **start)
    assert result.status == bool(re.search(r"\bE[A-Z]+$", result.stdout)), result
    return result.stdout.strip(), result.stderr


@pytest.mark.parametrize("column, adapter", enumerate(NAMES))
def test_limits(host, column, adapter):
    listed = dict(line.split() for line in ask(host, adapter, "limits")[0].splitlines())
    assert listed == {name: str(values[column]) for name, values in LIMITS.items()}


def test_the_option_as_people_type_it(host):
    assert "mlx5_0" in host.run("ibv_devices", options=["--adapter", " ConnectX\r"]).stdout
    assert "irdma0" in host.run("ibv_devices", env={"UROCE_ADAPTER": "E810"}).stdout
    assert "uroce0" in host.run("ibv_devices", env={"UROCE_ADAPTER": "e810"}, options="--adapter none").stdout
    assert "connectx, e810, thor, rxe, portable" in host.run("true", options="--adapter mlx5", status=2).stderr


@pytest.mark.parametrize("adapter, name", NAMES.items())
def test_verbs_sysfs_and_netlink_agree(veth, adapter, name):
    host = veth.server
    host.options += ["--adapter", adapter]
    versions = ["v1", "v2"] if IPV4_INDEX[adapter] == 3 else ["v2"]
    expected = [(ipaddress.ip_address(gid), version) for gid in ("fe80::5efe:10.77.0.1", "::ffff:10.77.0.1", "fd77::1")
                for version in versions]

    info = host.run(f"ibv_devinfo -v -d {name}").stdout
    listed = re.findall(r"GID\[ *(\d+)\]:\s+([0-9a-f:.]+), RoCE (v\d)", info)
    assert [(ipaddress.ip_address(gid), version) for _, gid, version in listed] == expected
    assert [int(index) for index, _, _ in listed] == list(range(len(expected)))

    script = "cd ports/1; for i in $(ls gid_attrs/types); do echo $(cat gids/$i gid_attrs/types/$i); done; ls gids"
    lines = host.run(["sh", "-c", f"cd /sys/class/infiniband/{name}; cat device/vendor; {script}"]).stdout.splitlines()
    assert lines.pop(0) == {"e810": "0x8086", "thor": "0x14e4"}.get(adapter, "0x7572")
    assert [(ipaddress.ip_address(line.split()[0]), line[-2:]) for line in lines[:len(expected)]] == expected
    assert len(lines) - len(expected) == int(re.search(r"gid_tbl_len:\s+(\d+)", info)[1])

    (device,) = json.loads(host.run("rdma -d -j dev").stdout)
    assert device["ifname"] == name
    assert ("XRC" in device["caps"]) == bool(re.search(r"^\s+XRC$", info, re.M)) == (adapter == "connectx")


@pytest.mark.parametrize("adapter, present, absent", [
    ("connectx", "out_of_buffer out_of_sequence packet_seq_err rnr_nak_retry_err np_cnp_sent", "send_rnr_err"),
    ("e810", "cnpSent cnpHandled RxECNMrkd", "np_cnp_sent"),
    ("thor", "rx_out_of_buffer oos_drop_count dup_req to_retransmits", "duplicate_request"),
    ("rxe", "send_rnr_err rcvd_pkts completer_retry_err", "np_cnp_sent")])
def test_counter_names(host, adapter, present, absent):
    command = ["sh", "-c", f"cd /sys/class/infiniband/{NAMES[adapter]}/ports/1/hw_counters && grep . *"]
    listed = dict(line.split(":") for line in host.run(command, options=f"--adapter {adapter}").stdout.split())
    assert set(present.split()) <= set(listed) and absent not in listed


@pytest.mark.parametrize("adapter, index", [("connectx", index) for index in range(6)] + [("e810", 0), ("e810", 1)])
def test_every_gid_index_works_between_hosts(veth, adapter, index):
    for process in veth.run(f"ibv_rc_pingpong -g {index} -c -n 20", options=f"--adapter {adapter}"):
        assert "20 iters" in process.stdout and "invalid data" not in process.stdout
    assert veth.client.udp_datagrams() >= 20


@pytest.mark.parametrize("indexes", ["0 0 0 0", "0 1 0 3", "0 2 0 2", "0 5 0 4"])
def test_every_gid_index_works_on_loopback(linked_host, indexes):
    assert ask(linked_host, "thor", f"between {indexes}") == ("", "")


def test_a_peer_without_the_option_understands_the_link_local_gid(veth):
    veth.server.options += ["--adapter", "connectx"]
    veth.run("ibv_rc_pingpong -g 0 -c -n 20")


def test_gids_follow_the_addresses(veth):
    program = veth.server.start("gids", options="--adapter e810")
    program.wait_for("^0=fe80::5efe:a4d:1 1=::ffff:10.77.0.1 2=fd77::1 $")
    veth.server.admin("ip address del 10.77.0.1/24 dev net0")
    program.wait_for("^2=fd77::1 $")
    veth.server.admin("ip address add 10.77.0.9/24 dev net0")
    program.wait_for("^0=fe80::5efe:a4d:9 1=::ffff:10.77.0.9 2=fd77::1 $")


@pytest.mark.parametrize("adapter, cases", {
    "connectx": {
        "rc 100 100 1 3 0": "128 128 1 4 60", "rc 8192 1 1 1 0": "8192 4 1 1 60", "rc 8193 1 1 1 0": "only 8192",
        "rc 100 0 1 0 64": "102 0 1 0 124", "rc 1 1 1 1 828": "1 4 1 1 828", "rc 1 1 1 1 829": "at most 828",
        "ud 1 1 1 1 956": "1 4 1 1 956", "ud 1 1 1 1 957": "at most 956", "rc 32768 1 1 1 0 4": "32768 4 1 1 12",
        "rc 1 32769 1 1 0": "max_qp_wr is 32768", "rc 1 1 31 1 0": "max_sge is 30",
        "rc 1 1 1 1 4294967295": "at most 828"},
    "e810": {
        "rc 16 16 1 1 0": "127 31 1 1 0", "rc 16255 1 2 1 39": "16255 7 2 1 39", "rc 16256 1 2 1 39": "only 16255",
        "rc 8128 1 1 1 101": "only 8127", "rc 4063 4063 13 13 0": "4063 4095 13 13 0", "rc 4064 1 13 1 0": "only 4063",
        "rc 1 1 1 1 102": "at most 101", "rc 1 1 1 14 0": "max_sge is 13", "rc 4294967295 1 1 1 0": "only 16255"},
    "thor": {"rc 100 100 6 6 96": "100 100 6 6 96", "rc 1 1 7 1 0": "max_sge is 6", "rc 1 1 1 1 97": "at most 96"},
    "rxe": {
        "rc 100 128 1 3 64": "127 255 4 3 64", "rc 1 1 3 1 0": "1 1 3 1 48", "rc 1 1 1 1 513": "at most 512",
        "rc 1048576 1 1 1 0": "2097151 1 1 1 16"},
    "portable": {
        "rc 100 100 2 3 0": "100 100 2 3 0", "rc 4063 4063 6 6 96": "4063 4063 6 6 96",
        "rc 4064 1 1 1 0": "the E810's max_qp_wr is 4063", "rc 1 1 7 1 0": "the Thor's max_sge is 6",
        "rc 1 1 1 1 97": "at most 96 on the Thor", "ud 1 4096 1 1 0": "1 4096 1 1 0",
        "rc 1 8192 1 6 0": "the E810's ring holds only 8191"},
}.items(), ids=list(NAMES))
def test_queue_sizes(host, adapter, cases):
    for sizes, expected in cases.items():
        answer, said = ask(host, adapter, f"qp {sizes}")
        if expected[0].isdigit():
            assert answer == expected, sizes
        else:
            assert answer == "EINVAL" and expected in said and re.search("ConnectX|E810|Thor|rxe", said), sizes


@pytest.mark.parametrize("adapter, question, expected", [
    ("rxe", "srq 100 27", "127 27"), ("rxe", "srq 100 28", "EINVAL"), ("thor", "srq 100 7", "EINVAL"),
    ("connectx", "depths 3 5", "4 8"), ("connectx", "depths 17 16", "EINVAL"), ("connectx", "depths 1 0", "EREMOTEIO"),
    ("e810", "depths 255 127", "255 127"), ("e810", "depths 0 0", "255 127"), ("e810", "depths 1 128", "EINVAL"),
    ("thor", "depths 200 126", "126 126"), ("thor", "depths 1 127", "EINVAL"),
    ("rxe", "depths 100 128", "128 128"), ("portable", "depths 3 3", "3 3"), ("portable", "depths 17 1", "EINVAL"),
    ("thor", "qp rc 1 1 1 1 0 0x100", "EOPNOTSUPP"), ("connectx", "qp rc 1 1 1 1 0 0x1000", "EOPNOTSUPP"),
    ("rxe", "qp rc 1 1 1 1 0 0x1900", "1 1 1 1 16")])
def test_other_sizes(host, adapter, question, expected):
    assert ask(host, adapter, question)[0] == expected


@pytest.mark.parametrize("adapter", NAMES)
def test_a_cards_rings_count_as_locked_memory(host, adapter):
    def create(question):
        return host.run(f"prlimit --memlock=65536 imitation {question}", options=f"--adapter {adapter}", status=None)
    for question in ["qp rc 4000 1 6 1 0"] + ["srq 4000 6"] * (adapter != "e810"):
        refused = create(question)
        assert (refused.stdout == "ENOMEM\n") == ("ulimit -l" in refused.stderr) == (adapter != "rxe"), refused
    assert create("qp rc 16 16 1 1 0").status == 0


@pytest.mark.parametrize("feature, refusing", {
    "many_elements": "e810 thor portable", "deep_queue": "connectx e810 portable", "long_inline": "e810 thor portable",
    "unreliable_connection": "e810 thor", "builders": "e810", "xrc": "e810 thor rxe portable", "shared_queue": "e810",
    "device_memory": "connectx e810 thor rxe portable", "large_group": "e810 thor portable",
    "alternate_path": "e810 thor", "drain": "connectx", "gid_index": "e810 rxe portable"}.items())
def test_only_the_program_that_assumes_is_refused(host, feature, refusing):
    for adapter in ["none", *NAMES]:
        answer, said = ask(host, adapter, f"assume {feature}")
        assert bool(answer) == (adapter in refusing.split()), adapter
        if answer and feature != "gid_index":
            assert re.search("ConnectX|E810|Thor|rxe", said), adapter
        assert ask(host, adapter, f"ask {feature}")[0] == "", adapter


@pytest.mark.parametrize("verb, address, expected", [
    ("rtr", "10.77.0.2", ""), ("rtr", "fd77::2", ""), ("ah", "10.77.0.2", ""), ("ah", "239.0.0.1", ""),
    ("rtr", "10.77.0.200", "ETIMEDOUT"), ("rtr", "fd77::200", "ETIMEDOUT"), ("ah", "198.51.100.1", "ETIMEDOUT"),
    ("rtr", "fd99::1", "ENETUNREACH")])
def test_an_address_needs_a_route_and_a_neighbour(veth, verb, address, expected):
    index = int(":" in address)
    answer, said = ask(veth.server, "rxe", f"{verb} {index + 1} {address}")
    assert answer == expected and (address in said) == bool(expected)
    assert ask(veth.server, "none", f"{verb} {index} {address}")[0] == ""


@pytest.mark.parametrize("addresses, expected", [
    ("10.77.0.2", "RDMA_CM_EVENT_ADDR_RESOLVED rxe0"), ("fd77::2", "RDMA_CM_EVENT_ADDR_RESOLVED rxe0"),
    ("10.77.0.200", "RDMA_CM_EVENT_ADDR_ERROR ETIMEDOUT"), ("198.51.100.1", "ENETUNREACH"),
    ("198.51.100.1 10.77.0.1", "RDMA_CM_EVENT_ADDR_ERROR ETIMEDOUT")])
def test_resolving_needs_a_route_and_a_neighbour(veth, addresses, expected):
    answer, said = ask(veth.server, "rxe", f"resolve {addresses}")
    assert answer == expected and (addresses.split()[0] in said) == ("RESOLVED" not in expected)


def test_only_the_router_must_answer(veth):
    veth.server.admin("ip route add 198.51.100.0/25 via 10.77.0.2")
    veth.server.admin("ip route add 198.51.100.128/25 via 10.77.0.200")
    veth.server.admin("ip address add fe80::1/64 dev net0 nodad")
    veth.server.admin("ip route add 192.0.2.0/24 via inet6 fd77::2 dev net0")
    addresses = "198.51.100.1", "198.51.100.129", "192.0.2.1"
    assert [ask(veth.server, "e810", f"rtr 1 {address}")[0] for address in addresses] == ["", "ETIMEDOUT", ""]


def test_a_device_uses_only_its_own_interface(network, veth):
    """The peer's other address is routed through net1, which the default device follows."""
    network.cable(veth.server, "net1", ["10.78.0.1/24"], veth.client, "net1", ["10.78.0.2/24"])
    veth.client.admin("sysctl -qw net.ipv4.conf.all.arp_ignore=1")
    answer, said = ask(veth.server, "connectx", "rtr 3 10.78.0.2")
    assert answer == "ETIMEDOUT" and "does not answer on net0, the only interface of mlx5_0" in said
    assert ask(veth.server, "none", "rtr 0 10.78.0.2")[0] == ""
    veth.server.options = []
    assert ask(veth.server, "connectx", "rtr 3 10.78.0.2")[0] == "ENODEV"


@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
@pytest.mark.parametrize("adapter", ["none", "rxe"])
def test_a_device_hears_only_its_own_interface(network, adapter, ipv6):
    """The client's packets for the server's address on net0 are put on the other cable."""
    pair = network.veth(ipv6=ipv6)
    network.cable(pair.server, "net1", ["10.78.0.1/24"], pair.client, "net1", ["10.78.0.2/24"])
    pair.server.admin("sysctl -qw net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.net1.rp_filter=0")
    pair.server.admin("ip link set net1 address 02:00:00:00:78:01")
    pair.client.admin(["nft", """table netdev detour { chain out { type filter hook egress device net0 priority 0
        udp dport 4791 ether daddr set 02:00:00:00:78:01 fwd to net1; }; }"""])
    pair.server.options += ["--adapter", adapter]
    server, client = pair.start(f"ibv_rc_pingpong -n 3 -g {ipv6 + (adapter == 'rxe')}",
                                f"ibv_rc_pingpong -n 3 -g {int(ipv6)}")
    client.finish(status=int(adapter == "rxe"))
    if adapter == "rxe":
        server.kill()
    assert ("they come in by net1" in server.finish(status=None).stderr) == (adapter == "rxe")


@pytest.mark.parametrize("where", ["host", "veth"])
def test_rdma_cm_connects(network, where):
    pair = network.veth() if where == "veth" else Pair(*[network.host()] * 2)
    for host in {pair.server, pair.client}:
        host.options += ["--adapter", "thor"]
    _, client = run_cm(pair, "rping -s -C 3 -V", "rping -c -C 3 -V -v -a {}")
    assert client.stdout.count("ping data") == 3


def test_the_rxe_profile_answers_as_rxe_does(rxe):
    """The guest's GIDs are laid out as ours, and neither host has a route beyond the switch."""
    features = "many_elements long_inline unreliable_connection builders xrc shared_queue device_memory drain"
    questions = [
        "limits", "qp rc 100 128 1 3 64", "qp ud 1 1 3 1 0", "qp rc 1 1 1 1 513", "qp rc 1 1 33 1 0", "srq 100 27",
        "srq 100 28", "rtr 1 10.77.0.200", "ah 1 198.51.100.1", "resolve 10.77.0.200", "resolve 198.51.100.1",
        *(f"assume {feature}" for feature in features.split())]
    script = "; ".join(f"echo {question}: $(imitation {question})" for question in questions)
    ours = rxe.peer.run(["sh", "-c", script], options="--adapter rxe")
    assert ours.stdout.splitlines() == rxe.run(["sh", "-c", script]).stdout.splitlines()
