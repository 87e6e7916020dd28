"""RDMA netlink: what iproute2's `rdma` shows, and that it agrees with sysfs and verbs."""
import json
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from harness.cm import start_held_connection, start_server

TWO_DEVICES = "--netdev lo,net0"


def rdma(host, arguments, **start):
    return json.loads(host.run(f"rdma -j -d {arguments}", **start).stdout)


def summary(host, **start):
    """For each device, the counts that are not 0."""
    return {row["ifname"]: {kind: count for kind, count in row.items() if count and not kind.startswith("if")}
            for row in rdma(host, "resource", **start)}


def hold(host, count, **start):
    """Returns the process, its QPs' numbers and its MRs' keys."""
    holder = host.start(f"holder {count}", stdin=subprocess.PIPE, **start)
    holder.wait_for("^ready")
    return holder, *([int(value, 0) for value in re.findall(rf"{kind} (\w+)", holder.stdout)] for kind in ("qp", "mr"))


def sysfs(host, path, **start):
    return host.run(f"cat /sys/class/infiniband/{path}", **start).stdout.strip()


def run_client(host, case, **start):
    client = shutil.copy(Path(__file__).with_name("netlink_client.py"), host.folder)
    host.run(["python3", client, case], **start)


@pytest.fixture
def wired(veth):
    """A host with lo and net0, where each command chooses its devices."""
    veth.server.options.clear()
    return veth.server


def test_devices_agree_with_sysfs_and_verbs(wired):
    devices = rdma(wired, "dev", options=TWO_DEVICES)
    assert [(device["ifindex"], device["ifname"]) for device in devices] == [(0, "uroce0"), (1, "uroce1")]
    listed = wired.run("ibv_devices", options=TWO_DEVICES).stdout
    for device in devices:
        for field, file in ("node_guid", "node_guid"), ("sys_image_guid", "sys_image_guid"), ("fw", "fw_ver"):
            assert device[field] == sysfs(wired, f"{device['ifname']}/{file}", options=TWO_DEVICES)
        assert re.search(rf"{device['ifname']}\s+{device['node_guid'].replace(':', '')}", listed)
    assert rdma(wired, "dev show uroce1", options=TWO_DEVICES) == devices[1:]
    run_client(wired, "device_indexes", options=TWO_DEVICES)


def test_links_follow_their_interfaces(wired):
    def links():
        return [(link["ifname"], link["netdev"], link["netdev_index"], link["state"], link["physical_state"])
                for link in rdma(wired, "link", options=TWO_DEVICES)]
    index = json.loads(wired.admin("ip -j link show net0"))[0]["ifindex"]
    assert links() == [("uroce0", "lo", 1, "ACTIVE", "LINK_UP"), ("uroce1", "net0", index, "ACTIVE", "LINK_UP")]
    wired.admin("ip link set net0 down")
    assert links()[1] == ("uroce1", "net0", index, "DOWN", "DISABLED")


def test_an_infiniband_link_has_a_lid(veth):
    link, = rdma(veth.client, "link show uroce0/1", options="--link ib")
    assert link["lid"] == int(sysfs(veth.client, "uroce0/ports/1/lid", options="--link ib"), 0) == 2
    assert "netdev" not in link and "CM" in link["caps"]


@pytest.mark.parametrize("command", ["link add rxe0 type rxe netdev lo", "link delete uroce0",
                                     "dev set uroce0 name other", "statistic show"])
def test_what_is_not_supported_is_refused(host, command):
    assert "Operation not supported" in host.run(f"rdma {command}", status=None).stderr


@pytest.mark.parametrize("case", ["every_way_of_sending", "character_devices", "bad_requests", "other_sockets"])
def test_requests(host, case):
    run_client(host, case)


def test_resources_of_all_processes(host):
    assert summary(host) == {"uroce0": {}}
    holders = [hold(host, count) for count in (2, 3)]
    assert summary(host) == {"uroce0": {"pd": 2, "cq": 2, "qp": 5, "mr": 5, "ctx": 2, "srq": 2}}
    for holder, numbers, keys in holders:
        (context,), (pd,), (cq,), (srq,), mrs, qps = (
            rdma(host, f"resource show {kind} pid {holder.pid}") for kind in ("ctx", "pd", "cq", "srq", "mr", "qp"))
        assert context["comm"] == "holder" and pd["ctxn"] == cq["ctxn"] == context["ctxn"] and cq["cqe"] == 63
        assert {row["pdn"] for row in [srq, *mrs, *qps]} == {pd["pdn"]}
        assert [(int(mr["rkey"], 16), mr["mrlen"]) for mr in mrs] == [(key, 4096) for key in keys]
        assert list(map(int, srq["lqpn"])) == numbers
        states = {qp["lqpn"]: (qp["type"], qp["state"], qp["rqpn"], qp.get("port")) for qp in qps}
        assert states == {number: ("RC", "RESET", 0, None) for number in numbers} | {
            numbers[0]: ("RC", "RTS", numbers[0], 1)}
        assert rdma(host, f"resource show pd dev uroce0 pdn {pd['pdn']}") == [pd]
        assert [qp["lqpn"] for qp in rdma(host, f"resource show qp link uroce0/1 lqpn {numbers[0]}")] == numbers[:1]


def test_resources_belong_to_an_interface_and_a_fabric(wired):
    hold(wired, 1, options="--netdev net0")
    hold(wired, 2, options="--netdev net0 --port 4792")
    counts = summary(wired, options=TWO_DEVICES)
    assert counts["uroce0"] == {} and counts["uroce1"]["qp"] == 1
    assert summary(wired, options="--netdev net0 --port 4792")["uroce0"]["qp"] == 2


def test_connection_manager_ids(host):
    server = start_server(host, "0.0.0.0")
    client = start_held_connection(host, "127.0.0.1")
    ids = {(row["pid"], row["state"]): row for row in rdma(host, "resource show cm_id")}
    assert set(ids) == {(server.pid, "LISTEN"), (server.pid, "CONNECT"), (client.pid, "CONNECT")}
    active, passive = ids[client.pid, "CONNECT"], ids[server.pid, "CONNECT"]
    assert ids[server.pid, "LISTEN"]["src-addr"] == "0.0.0.0:7000"
    assert active["dst-addr"] == passive["src-addr"] == "127.0.0.1:7000" and active["src-addr"] == passive["dst-addr"]
    qp, = rdma(host, f"resource show qp pid {client.pid}")
    assert (qp["lqpn"], qp["rqpn"]) == (active["lqpn"], passive["lqpn"])


def test_a_dump_that_is_longer_than_the_sockets_queue(host):
    _, numbers, _ = hold(host, 10000)
    assert sorted(qp["lqpn"] for qp in rdma(host, "resource show qp")) == sorted(numbers)
    srq, = rdma(host, "resource show srq")
    assert int(srq["lqpn"][0]) == numbers[0]
    run_client(host, "a_client_that_does_not_read")


def test_a_stopped_process_is_left_out_and_named(host):
    stopped, _, _ = hold(host, 1)
    hold(host, 2)
    stopped.kill(signal.SIGSTOP)
    process = host.run("rdma resource")
    assert " qp 2 " in process.stdout and f"process {stopped.pid} is stopped" in process.stderr


@pytest.mark.parametrize("order", ["$LD_PRELOAD:{}", "{}:$LD_PRELOAD"])
def test_stacked_with_librspreload(host, order):
    library, = Path("/usr/lib").glob("*/rsocket/librspreload.so")
    assert "uroce0/1" in host.run(["sh", "-c", f"LD_PRELOAD={order.format(library)} rdma link"]).stdout
