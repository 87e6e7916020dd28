"""--devices, --name, and --netdev auto and all."""
import json
import re

import pytest

from harness import Pair
from harness.cm import serve_cm
from harness.software import check_ucx


def devices(host, options=(), **start):
    """Each device's name and interface."""
    links = json.loads(host.run("rdma -j link", options=options, **start).stdout)
    return [f"{link['ifname']} {link['netdev']}" for link in links]


def sent_by_device(process):
    return {name: int(sent) for name, sent in re.findall(r"(\w+) counters of .* sent_bytes=(\d+)", process.stderr)}


def test_loopback_devices_differ(host):
    info = host.run("ibv_devinfo -v", options="--devices 8").stdout
    assert re.findall(r"hca_id:\s+(\w+)", info) == [f"uroce{index}" for index in range(8)]
    assert re.findall(r"GID\[ *0\]:\s+::ffff:([\d.]+)", info) == [f"127.0.0.{last}" for last in range(1, 9)]
    assert len(set(re.findall(r"node_guid:\s+(\S+)", info))) == 8 and info.count("PORT_ACTIVE (4)") == 8
    assert devices(host, env={"UROCE_DEVICES": " 2\r"}) == ["uroce0 lo", "uroce1 lo"]
    assert host.run("ls /sys/class/infiniband", options="--devices 2").stdout.split() == ["uroce0", "uroce1"]


def test_an_address_of_lo_belongs_to_one_device(host):
    host.admin("ip address add 127.0.0.2/8 dev lo")
    first = host.run("ibv_devinfo -v -d uroce0", options="--devices 2").stdout
    assert "127.0.0.2" not in first and "127.0.0.2" in host.run("ibv_devinfo -v").stdout


@pytest.mark.parametrize("options", ["", "--adapter connectx", "--link ib"])
def test_traffic_between_the_devices_of_one_process(linked_host, options):
    result = linked_host.run("imitation between 1 0 2 0", options=f"--devices 3 --log info {options}")
    sent = sent_by_device(result)
    assert sorted(name[-1] for name in sent) == ["1", "2"] and min(sent.values()) >= 101000


@pytest.mark.parametrize("program", ["ibv_rc_pingpong -g 0", "ibv_ud_pingpong -g 0", "ibv_rc_pingpong"])
def test_traffic_between_processes(local, program):
    options = "--devices 3 --log info" + ("" if "-g" in program else " --link ib")
    server, client = local.run(f"{program} -c -n 50 -s 1000 -d uroce2", f"{program} -c -n 50 -s 1000 -d uroce1",
                               options=options)
    assert "invalid data" not in server.stdout
    assert sent_by_device(server)["uroce2"] >= 50000 and sent_by_device(client)["uroce1"] >= 50000


@pytest.mark.parametrize("listening, source, client_device", [
    ("-a 127.0.0.3", "-I 127.0.0.2", "uroce1"), ("", "-I 127.0.0.1", "uroce0"), ("", "", "uroce2")])
def test_rdma_cm_chooses_the_device_by_address(linked_host, listening, source, client_device):
    linked_host.options += ["--devices", "3"]
    server = serve_cm(linked_host, f"rping -s -C 5 -V {listening}")
    client = linked_host.run(f"rping -c -C 5 -V -v -a 127.0.0.3 {source}", options="--log info")
    assert client.stdout.count("ping data") == 5
    assert list(sent_by_device(server.finish())) == ["uroce2"] and list(sent_by_device(client)) == [client_device]


def test_ucx_uses_the_device_that_it_is_given(host):
    host.options += ["--devices", "2"]
    check_ucx(Pair(host, host), "tag_bw", 65536, env={"UCX_NET_DEVICES": "uroce1:1"})


def test_resources_are_each_devices_own(host):
    host.options += ["--devices", "2"]
    server = host.serve("ibv_rc_pingpong -g 0 -d uroce1", 18515)
    assert [qp["ifname"] for qp in json.loads(host.run("rdma -j resource show qp").stdout)] == ["uroce1"]
    assert "uroce1" in host.run(f"uroce stat {server.pid}", device=False).stdout


@pytest.mark.parametrize("options, env, expected", [
    ("--name mlx5_ --devices 2", {}, ["mlx5_0 lo", "mlx5_1 lo"]), ("", {"UROCE_NAME": " Rail-\r"}, ["Rail-0 lo"]),
    ("--adapter thor --name rocep1s0f", {}, ["rocep1s0f0 lo"]),
    ("--adapter thor --devices 2", {}, ["bnxt_re0 lo", "bnxt_re1 lo"]),
    ("--devices 2", {"UROCE_NETDEV": "net9"}, ["uroce0 lo", "uroce1 lo"]),
    ("--n lo", {"UROCE_DEVICES": "2"}, ["uroce0 lo"])])
def test_names(host, options, env, expected):
    assert devices(host, options, env=env) == expected
    names = [device.split()[0] for device in expected]
    assert re.findall(r"hca_id:\s+(\S+)", host.run("ibv_devinfo", options=options, env=env).stdout) == names
    first = host.run("cat /sys/class/infiniband_verbs/uverbs0/ibdev", options=options, env=env)
    assert first.stdout.strip() == names[0]


@pytest.mark.parametrize("options, message", [
    ("--devices 0", "from 1 to 8"), ("--devices 9", "from 1 to 8"), ("--devices two", "from 1 to 8"),
    ("--devices 2 --netdev net0", "cannot go with --netdev"), ("--netdev all --devices 2", "cannot go with --netdev"),
    ("--name a/b", "letters"), ("--name a:b", "letters"), ("--name ..", "letters"), ("--name " + "a" * 15, "up to 14"),
    ("--netdev auto", "no default route")])
def test_refusals(host, options, message):
    assert message in host.run("true", options=options, status=2).stderr


@pytest.fixture
def crowded(network):
    """net0 and net1 are usable. net2 is down, and net3 has only a link-local address."""
    host, other = network.host(), network.host()
    for number, addresses in enumerate([["10.77.0.1/24"], ["fd78::1/64"], ["10.79.0.1/24"], ["fe80::1/64"]]):
        network.cable(host, f"net{number}", addresses, other, f"net{number}", [])
    host.admin("ip link set net2 down")
    return host


def test_netdev_all(crowded):
    assert devices(crowded, "--netdev all") == ["uroce0 net0", "uroce1 net1", "uroce2 lo"]
    assert devices(crowded, env={"UROCE_NETDEV": "lo, ALL"}) == ["uroce0 lo", "uroce1 net0", "uroce2 net1"]
    crowded.admin("ip -batch -", "".join(
        f"link add a{n} up type veth peer name b{n}\nlink set b{n} up\naddress add 10.{n}.0.1/24 dev a{n}\n"
        f"link show a{n}\n" for n in range(6)))
    assert "more than 8 interfaces" in crowded.run("true", options="--netdev all", status=2).stderr


def test_netdev_auto(crowded):
    crowded.admin("ip route add default via fd78::2")
    assert devices(crowded, "--netdev auto") == ["uroce0 net1"]
    crowded.admin("ip -batch -", "route add default dev net3 metric 20\nroute add default via 10.77.0.2 metric 10\n"
                  "route add default dev net1 table 7\n")
    assert devices(crowded, "--netdev Auto --netdev lo --netdev net0") == ["uroce0 net0", "uroce1 lo"]
    assert devices(crowded, env={"UROCE_NETDEV": "auto"}) == ["uroce0 net0"]
    assert devices(crowded, "--netdev auto --check") == ["uroce0 net0"]


def test_stat_needs_no_default_route(host):
    server = host.serve("ibv_rc_pingpong -g 0", 18515)
    assert str(server.pid) in host.run("uroce stat", device=False, env={"UROCE_NETDEV": "auto"}).stdout


def test_netdev_auto_carries_traffic(veth):
    for host, other in (veth.server, veth.client), (veth.client, veth.server):
        host.admin(f"ip route add default via {other.ipv4}")
        host.options = ["--netdev", "auto"]
    veth.run("ibv_rc_pingpong -g 0 -c -n 20")
    assert veth.client.udp_datagrams() >= 20
