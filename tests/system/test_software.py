"""UCX, libfabric and the rest, unmodified. Our counters show that their bytes went through uroce."""
import re
import shutil
import uuid

import pytest

from harness import Pair
from harness.cm import run_cm, serve_cm
from harness.counters import check_moved
from harness.software import (FABRIC_PORT, FIO_PORT, QPERF_PORT, UCX_PORT, check_fabric, check_ucx,
                              check_ucx_connections)

UCP_TESTS = [("tag_lat", 8), ("tag_bw", 1 << 20), ("ucp_put_bw", 65536), ("ucp_get", 65536), ("ucp_fadd", 8),
             ("ucp_cswap", 8), ("ucp_add", 8), ("ucp_swap", 4), ("stream_bw", 65536),
             ("ucp_am_bw", 20000), ("ucp_put_lat", 8)]
UCT_TESTS = [("am_lat", 8), ("put_bw -D zcopy", 65536), ("get -D bcopy", 4096), ("fadd", 8)]
ENDPOINTS = ["msg", "rdm", "dgram"]


@pytest.fixture
def pair(host):
    return Pair(host, host)


def test_ucx_lists_its_transports_with_no_variables(host):
    listing = host.run("ucx_info -d")
    for transport in ("rc_verbs", "ud_verbs"):
        assert re.search(rf"Transport: {transport}\n# +Device: uroce0:1", listing.stdout)
    assert "Connection manager: rdmacm" in listing.stdout
    assert listing.stderr == ""
    assert not re.search("UCX +(WARN|ERROR)", listing.stdout)


@pytest.mark.parametrize("test, size", UCP_TESTS)
def test_ucx_on_one_host(pair, test, size):
    check_ucx(pair, test, size)


@pytest.mark.parametrize("test, size", UCP_TESTS)
def test_ucx_between_hosts(veth, test, size):
    check_ucx(veth, test, size)


@pytest.mark.parametrize("test, size", UCP_TESTS[:2])
def test_ucx_over_datagrams_on_one_host(local, test, size):
    check_ucx(local, test, size, transports="ud_verbs")


def test_ucx_over_datagrams_between_hosts(network):
    check_ucx(network.veth(), "tag_bw", 65536, transports="ud_verbs")


@pytest.mark.parametrize("endpoint", ENDPOINTS)
def test_libfabric_on_one_host(local, endpoint):
    check_fabric(local, endpoint)


@pytest.mark.parametrize("endpoint", ENDPOINTS)
def test_libfabric_between_hosts(veth, endpoint):
    check_fabric(veth, endpoint)


@pytest.mark.parametrize("transports", ["rc_verbs,ud_verbs", "ud_verbs"])
def test_ucx_sleeps_between_messages(local, transports):
    check_ucx(local, "tag_lat -E sleep", 8, transports=transports)


def test_a_poll_reports_what_completed_while_it_yielded(host):
    """Otherwise libfabric meets the disconnection first, and reports a delivered message as flushed."""
    host.run("yielding")


@pytest.mark.parametrize("name, outcome", [("libuct_ib.so.0", "event"), ("mca_btl_openib.so", "event"),
                                           ("other.so", "no event")])
def test_arming_a_cq_that_is_not_empty(host, stage, name, outcome):
    """uroce knows a library by the name of the file that opens the device, so a renamed program stands in for it."""
    shutil.copy(stage / "programs/late_arm", host.folder / name)
    assert host.run(f"./{name}").stdout == f"{outcome}\n"


def test_a_poll_naps_where_yields_are_slow(host):
    host.run("napping")


@pytest.mark.parametrize("test, size", UCT_TESTS)
def test_ucx_transport_layer(pair, test, size):
    check_ucx(pair, f"{test} -x rc_verbs -d uroce0:1", size)


def test_ucx_connects_through_rdmacm_on_one_host(local):
    check_ucx_connections(local)


def test_ucx_connects_through_rdmacm_between_hosts(veth):
    check_ucx_connections(veth)


@pytest.mark.parametrize("server, client, port", [
    ("ucx_perftest", "ucx_perftest -t tag_bw -s 65536 -n 100 -w 1", UCX_PORT),
    ("fi_pingpong -p verbs", None, FABRIC_PORT)], ids=["ucx", "libfabric"])
def test_no_variables_are_needed(pair, server, client, port):
    check_moved(10000, *pair.run(server, client, port=port, options="--log info"))


@pytest.mark.parametrize("verb", ["write", "read", "send"])
def test_fio_between_hosts(veth, verb):
    job = f"fio --name=job --ioengine=rdma --port={FIO_PORT} --bs=64k --size=4m"
    server = serve_cm(veth.server, f"{job} --rw=read --iodepth=64")
    client = veth.client.run(f"{job} --rw=write --iodepth=8 --verb={verb} --hostname={veth.address}",
                             options="--log info")
    check_moved(4 << 20, server.finish(), client)


@pytest.mark.parametrize("link, tests", [("roce", "-cm1 rc_bi_bw rc_rdma_read_bw"),
                                         ("ib", "uc_lat ud_lat ver_rc_compare_swap ver_rc_fetch_add")])
def test_qperf_between_hosts(veth, link, tests):
    options = f"--link {link} --log info"
    server = veth.server.serve("qperf", QPERF_PORT, options=options)
    client = veth.client.run(f"qperf {veth.address} -t 1 {tests} quit", options=options)
    assert len(re.findall(r"^ +\w+ += +[1-9]", client.stdout, re.MULTILINE)) == len(tests.removeprefix("-cm1").split())
    check_moved(100, server.finish(), client)


def test_gloo_on_three_hosts_with_loss(network):
    hosts = network.bridge(3)
    for host in hosts:
        host.send_single_packets()
        host.drop(1)
    ranks = [host.start(f"gloo_check {rank} 3 .", options="--log info") for rank, host in enumerate(hosts)]
    assert [rank.finish().stdout.count("is right") for rank in ranks] == [3, 3, 3]
    check_moved(12 << 20, *ranks)
    assert all(host.dropped() for host in hosts)


@pytest.fixture(params=["pair", "veth"])
def anywhere(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("test, size", [*UCP_TESTS[1:5], ("tag_lat -E sleep", 8), ("stream_bw", 65536)])
def test_newer_ucx(anywhere, newer, test, size):
    check_ucx(anywhere, test, size, program=newer / "bin/ucx_perftest")


def test_newer_ucx_connects_through_rdmacm(anywhere, newer):
    check_ucx_connections(anywhere, newer / "bin/io_demo")


@pytest.mark.parametrize("endpoint", ENDPOINTS)
def test_newer_libfabric(anywhere, newer, endpoint):
    """conda-forge has the library but not its tools."""
    env = {"LD_LIBRARY_PATH": newer / "lib"}
    assert f"{newer}/lib/libfabric.so" in anywhere.client.run("ldd /usr/bin/fi_pingpong", env=env).stdout
    check_fabric(anywhere, endpoint, env)


def sent_bytes(host, interface):
    return int(host.admin(f"cat /sys/class/net/{interface}/statistics/tx_bytes"))


@pytest.mark.parametrize("subnet", ["10.78.0", "10.77.0"], ids=["two_subnets", "one_subnet"])
def test_newer_ucx_uses_both_rails(veth, newer, subnet):
    size, count = 4 << 20, 5
    veth.server.admin(f"ip link add net1 type veth peer name net1 netns {veth.client.pid}")
    for host, number in (veth.server, 11), (veth.client, 12):
        host.admin("ip -batch -", f"address add {subnet}.{number}/24 dev net1\nlink set net1 up\n")
        host.options += ["--netdev", "net1"]
    # UCX uses shared memory between hosts that have one boot ID.
    (veth.client.folder / "boot_id").write_text(f"{uuid.uuid4()}\n")
    veth.client.admin("mount --bind boot_id /proc/sys/kernel/random/boot_id")
    for host in veth.server, veth.client:
        assert "LOWER_UP" in host.admin("ip link show net1")
    program = newer / "bin/ucx_perftest"
    ends = veth.run([program], f"{program} -t tag_bw -s {size} -n {count} -w 1", port=UCX_PORT, options="--log info")
    check_moved(size * count, *ends)
    assert min(sent_bytes(veth.client, rail) for rail in ("net0", "net1")) > size * count // 3


@pytest.mark.parametrize("version", ["debian", "newer"])
@pytest.mark.parametrize("endpoint, address", [("msg", "127.0.0.1"), ("msg", "::1"), ("rdm", "127.0.0.1")])
def test_a_libfabric_server_on_loopback_keeps_its_port(host, request, version, endpoint, address):
    env = {"LD_LIBRARY_PATH": request.getfixturevalue("newer") / "lib"} if version == "newer" else {}
    result = host.run(f"fabric_port {endpoint} {address} 7001 0 7002", env=env)
    first, unnamed, second, *greeting = result.stdout.splitlines()
    assert [first, second] == [f"{address} 7001", f"{address} 7002"] and unnamed not in (first, second)
    assert greeting == (["hello"] if endpoint == "rdm" else []) and result.stderr == ""


def test_libfabric_is_told_of_a_port_that_cannot_be_kept(host):
    result = host.run("fabric_port msg 127.0.0.1 ?7001 7002")
    assert result.stdout == "127.0.0.1 7002\n" and re.search("7002, not 7001.*use 127.0.0.2", result.stderr)


def test_newer_rdma_core(anywhere, newer):
    assert "PORT_ACTIVE" in anywhere.server.run([newer / "bin/ibv_devinfo", "-v"]).stdout
    server, client = anywhere.run(f"{newer}/bin/ibv_rc_pingpong -g 0 -c -n 100", options="--log info")
    assert "invalid data" not in server.stdout
    check_moved(200 * 4096, server, client)
    server, client = run_cm(anywhere, f"{newer}/bin/rping -s -C 10 -V", f"{newer}/bin/rping -c -C 10 -V -v -a {{}}")
    assert client.stdout.count("ping data") == 10


def test_newer_buffer_verbs(host, newer):
    host.run("buffers", env={"LD_LIBRARY_PATH": newer / "lib"})
