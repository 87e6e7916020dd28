"""Debian's verbs programs, unmodified, on one host and between two."""
import os
import re

import pytest

BANDWIDTH = [f"ib_{operation}_bw" for operation in ("send", "write", "read", "atomic")]
LATENCY = [f"ib_{operation}_lat" for operation in ("send", "write", "read", "atomic")]
ALL_SIZES = [2 ** power for power in range(1, 24)]


def measured_sizes(client):
    """The message sizes that perftest printed a result for."""
    return [int(size) for size in re.findall(r"^ (\d+) +\d+ +\S+", client.stdout, re.MULTILINE)]


def perftest(pair, command):
    """perftest spins for a while at each size to calibrate its clock. On a busy machine that fails, without -F."""
    return pair.run(f"{command} -F", timeout=240)


def check_pingpong(pair, command):
    for process in pair.run(command):
        assert re.search(r"^\d+ iters in ", process.stdout, re.MULTILINE)
        assert "invalid data" not in process.stdout


def test_devinfo_shows_an_active_ethernet_port(host):
    output = host.run("ibv_devinfo -v").stdout
    for expected in (r"hca_id:\s+uroce0", "PORT_ACTIVE", r"link_layer:\s+Ethernet", r"active_mtu:\s+4096",
                     r"GID\[ *0\]:\s+::ffff:127.0.0.1, RoCE v2"):
        assert re.search(expected, output), expected


@pytest.mark.parametrize("mtu, path_mtu", [(1500, 1024), (9000, 4096)])
def test_the_path_mtu_fits_the_interface(network, mtu, path_mtu):
    assert re.search(rf"active_mtu:\s+{path_mtu}", network.veth(mtu).server.run("ibv_devinfo").stdout)


@pytest.mark.parametrize("command", [
    "ibv_rc_pingpong -c", "ibv_rc_pingpong -c -e", "ibv_rc_pingpong -c -N", "ibv_rc_pingpong -c -t",
    "ibv_rc_pingpong -c -o -P", "ibv_rc_pingpong -c -O", "ibv_rc_pingpong -c -j",
    "ibv_uc_pingpong -c", "ibv_ud_pingpong -c", "ibv_srq_pingpong -c", "ibv_srq_pingpong -c -e"])
def test_pingpong(local, command):
    check_pingpong(local, f"{command} -g 0")


@pytest.mark.parametrize("launcher", ["", "refuse getrandom"])
def test_xrc_pingpong(local, launcher):
    for process in local.run(f"{launcher} ibv_xsrq_pingpong -g 0 -n 100"):
        assert "success" in process.stdout


@pytest.mark.parametrize("program", BANDWIDTH + LATENCY)
def test_perftest_with_default_flags(local, program):
    _, client = perftest(local, program)
    assert len(measured_sizes(client)) == 1


@pytest.mark.parametrize("link, program", [("wire", program) for program in BANDWIDTH[:3]] +
                         [("shm", program) for program in BANDWIDTH[:3] + LATENCY[:3]])
def test_perftest_at_all_sizes(local, program):
    _, client = perftest(local, f"{program} -a -n 5")
    assert measured_sizes(client) == ALL_SIZES


@pytest.mark.parametrize("command", [f"{program} -q 4" for program in BANDWIDTH] + [
    "ib_send_bw -b", "ib_write_bw -b", "ib_read_bw -b", "ib_send_bw --use-srq", "ib_send_lat -e", "ib_read_lat -e",
    "ib_atomic_lat -A CMP_AND_SWAP", "ib_write_bw -l 8", "ib_write_bw --odp",
    "ib_send_bw -c UC -s 1024", "ib_write_bw -c UC", "ib_send_lat -c UC", "ib_write_lat -c UC",
    "ib_send_bw -c UD -s 1024", "ib_send_lat -c UD",
    "ib_send_bw -c XRC", "ib_write_bw -c XRC", "ib_read_bw -c XRC", "ib_atomic_bw -c XRC", "ib_send_lat -c XRC"])
def test_perftest_with_options(local, command):
    _, client = perftest(local, f"{command} -n 200")
    assert measured_sizes(client)


@pytest.mark.parametrize("launcher", ["", "taskset -c {core} "], ids=["anywhere", "one_core"])
def test_every_event_comes_with_its_completion(local, launcher):
    """This program polls once for each event, and fails or hangs if it finds nothing."""
    _, client = perftest(local, launcher.format(core=min(os.sched_getaffinity(0))) + "ib_send_lat -e -n 30000")
    assert measured_sizes(client)


@pytest.mark.parametrize("command", ["ib_send_bw -c UC", "ib_send_bw -c UD"])
def test_unreliable_perftest_loses_nothing_on_one_host(local, command):
    """The server waits for every message, as it may on a lossless fabric."""
    server, _ = perftest(local, command)
    assert measured_sizes(server)


def test_eight_pairs_at_once_with_few_descriptors(linked_host):
    ports = range(19000, 19008)
    launch = " ".join(["prlimit --nofile=1024 uroce run", *linked_host.options])
    commands = [f"{launch} {BANDWIDTH[port % 4]} -p {port} -n 500 -F" for port in ports]
    servers = [linked_host.serve(command, port, device=False) for command, port in zip(commands, ports)]
    clients = [linked_host.start(f"{command} 127.0.0.1", device=False) for command in commands]
    for process in clients + servers:
        process.finish()
    assert all(map(measured_sizes, clients))


@pytest.mark.parametrize("kind", ["rc", "uc", "ud", "srq"])
def test_pingpong_between_hosts(remote, kind):
    check_pingpong(remote, f"ibv_{kind}_pingpong -g {{gid}} -c -n 200")


def test_xrc_pingpong_between_hosts(veth):
    for process in veth.run("ibv_xsrq_pingpong -g 0 -n 100"):
        assert "success" in process.stdout


@pytest.mark.parametrize("program", BANDWIDTH + LATENCY)
def test_perftest_between_hosts(remote, program):
    _, client = perftest(remote, f"{program} -x {{gid}} -n 200" + (" -q 4" if program in BANDWIDTH else ""))
    assert measured_sizes(client)
    assert remote.client.udp_datagrams() >= 10


def test_perftest_at_all_sizes_between_hosts(veth):
    _, client = perftest(veth, "ib_send_bw -a -n 5")
    assert measured_sizes(client) == ALL_SIZES


@pytest.mark.parametrize("service", ["UC", "UD", "XRC"])
def test_perftest_services_between_hosts(veth, service):
    _, client = perftest(veth, f"ib_send_lat -c {service} -n 200")
    assert measured_sizes(client)
