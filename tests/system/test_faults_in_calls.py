"""Faults in calls, requests and devices. The cases of tests/programs/injected change their own faults as they run."""
import re
import signal
from pathlib import Path

import pytest

from harness.cm import serve_cm
from harness.counters import counters
from harness.patient import Patient

FOLDER = Path(__file__).parents[1] / "programs/injected"


def cases(*files):
    found = [case for file in files for case in re.findall(r"^CASE\((\w+)\)", (FOLDER / file).read_text(), re.M)]
    return [case for case in found if not case.startswith("print_")]


def test_every_listed_call_fails_and_then_works(host):
    tried = {name for case in cases("calls.c", "cm.c") for name in host.run(["injected", case]).stdout.split()}
    listed = {line.split()[0] for line in host.run("uroce fault verbs", device=False).stdout.splitlines()}
    assert listed - tried == {"rdma_write_cm_event"}  # which Debian's librdmacm does not have


@pytest.mark.parametrize("case", cases("statuses.c", "devices.c") + ["listener_outlives_its_device"])
def test_case(linked_host, case):
    linked_host.run(["injected", case])


def test_large_requests_on_omni_path_take_a_status(local):
    local.server.options += ["--link", "opa"]
    local.server.serve("ib_write_bw -n 20 -s 1M", 18515)
    client = local.client.run("ib_write_bw -n 20 -s 1M 127.0.0.1", options="--fault status=rem_abort:nth=5",
                              status=None)
    assert "Failed status 16" in client.output
    assert re.search(r"failed with IBV_WC_REM_ABORT_ERR: the failure was injected", client.stderr)


def failures(host, spec):
    return [list(map(int, line.split())) for line in
            host.run("injected print_failures", options=["--fault", spec]).stdout.split("\n")[:2]]


def test_calls_are_counted_and_a_seed_repeats_a_share(host):
    assert failures(host, "fail:verb=alloc_mw:nth=3-4,fail:verb=post_recv:every=40") == [[3, 4], [40, 80]]
    shares = "fail=30%:verb=alloc_mw,fail=30%:verb=post_recv,seed="
    windows, receives = failures(host, shares + "1")
    assert 15 < len(windows) < 45 and 15 < len(receives) < 45 and windows != receives
    assert failures(host, shares + "1") == [windows, receives] != failures(host, shares + "2")


@pytest.mark.parametrize("verb, message", [("rdma_create_event_channel", "Too many open files"),
                                           ("rdma_create_id", "Cannot allocate memory"),
                                           ("rdma_bind_addr", "Address already in use")])
def test_first_call_is_the_programs_and_not_librdmacms_probe(host, verb, message):
    server = host.run("rping -s -a 127.0.0.1", options=f"--fault fail:verb={verb}:nth=1", status=None)
    assert server.status != 0 and message in server.stderr and f"{verb}: the failure" in server.stderr


def test_any_verb_walks_through_a_programs_error_paths(host):
    failed = [re.search(r"uroce: (\w+): the failure", host.run("patient 1", status=1, options=[
        "--fault", f"fail:verb=any:nth={nth}"]).stderr)[1] for nth in range(1, 10)]
    assert failed == ["ibv_open_device", "ibv_alloc_pd", "ibv_create_cq", "ibv_reg_mr", "ibv_create_qp",
                      "ibv_modify_qp", "ibv_modify_qp", "ibv_modify_qp", "ibv_post_recv"]


@pytest.fixture
def rails(network, veth):
    """A second cable, so that each host has uroce0 on 10.77.0.0/24 and uroce1 on 10.77.1.0/24."""
    network.cable(veth.server, "net1", ["10.77.1.1/24"], veth.client, "net1", ["10.77.1.2/24"])
    for host in (veth.server, veth.client):
        host.options[host.options.index("net0")] = "net0,net1"
    return veth


def ping(rails, rail, spec, **run):
    """An rping over one rail, with faults at the client."""
    server = serve_cm(rails.server, f"rping -s -a 10.77.{rail}.1 -V -C 3")
    client = rails.client.run(f"rping -c -a 10.77.{rail}.1 -V -C 3", options=["--fault", spec, "--log", "info"], **run)
    server.kill()
    server.finish(status=None)
    return client


@pytest.mark.parametrize("aim", ["device=uroce1", "device=net1", "peer=10.77.1.1", "peer=10.77.1.0/24"])
def test_fault_strikes_one_rail(rails, aim):
    for fault in ("drop:opcode=send:nth=1", "rnr:nth=1"):
        seen = [counters(ping(rails, rail, f"{fault}:{aim}")) for rail in (0, 1)]
        assert seen[1]["resent_pkts"] + seen[1]["send_rnr_err"]
        assert not seen[0]["send_rnr_err"] and seen[0]["resent_pkts"] == seen[0]["probes_sent"]
    calls = f"fail:verb=resolve_addr:{aim},fail:verb=connect:{aim},fail:verb=modify_qp:{aim},status=fatal:{aim}"
    ping(rails, 0, f"{calls},drop=100%:{aim},rate=1kbit:{aim}")
    assert "rdma_resolve_addr: the failure" in ping(rails, 1, calls, status=None).stderr


def test_one_of_two_devices_is_removed(rails):
    patient = Patient(rails.server)
    assert patient.fault("remove net1") == "uroce0: port up\nuroce1: removed\n"
    assert patient.ask("write") == "success"
    assert "uroce1 has been removed already" in patient.fault("fatal uroce1", status=1)
    assert "uroce0 has neither failed nor been removed" in patient.fault("add uroce0", status=1)
    assert "no device of that name" in patient.fault("remove uroce2", status=1)
    assert "name is empty" in patient.fault("remove ''", status=2)
    assert patient.fault("FATAL") == "uroce0: failed, port up\nuroce1: removed\n"
    patient.process.wait_for("event: local catastrophic error")
    assert patient.fault("add") == "uroce0: port up\nuroce1: port up\n"


def test_process_that_dies_of_its_fault_is_no_failure_of_the_command(host):
    victim = host.start("injected print_ready_and_die_of_an_event")
    victim.wait_for("ready")
    assert "has ended" in host.run(f"uroce fault {victim.pid} fatal", device=False).stdout
    victim.finish(-signal.SIGIO)


def test_device_or_host_that_does_not_exist_is_named(host):
    assert "device=uroce1 is none of" in host.run("patient 0", options="--fault drop:device=uroce1").stderr
    assert "peer=nowhere.invalid" in host.run("patient 0", options="--fault drop:peer=nowhere.invalid", status=1).stderr
    patient = Patient(host)
    assert "has no device uroce1" in patient.fault("drop:device=uroce1", status=1)
    assert "peer=nowhere.invalid" in patient.fault("drop:peer=nowhere.invalid", status=1)
    assert patient.fault().startswith("faults: off")


def test_address_that_moves_is_reported_once(rails):
    host = rails.server
    watcher = host.start("injected print_events")
    watcher.wait_for("bound")
    host.admin("ip -batch -", "address add 10.77.5.1/24 dev net1\naddress del 10.77.0.1/24 dev net0\n"
                              "address add 10.77.0.1/24 dev net1\naddress del 10.77.5.1/24 dev net1\n")
    watcher.wait_for("ADDR_CHANGE")
    host.admin("ip link set net0 address 02:77:00:00:09:09")
    watcher.wait_for("ADDR_CHANGE\n.*ADDR_CHANGE")
    host.run(f"uroce fault {watcher.pid} remove", device=False)
    watcher.wait_for("DEVICE_REMOVAL")
    assert watcher.stdout.count("ADDR_CHANGE") == 2


def test_a_late_neighbour_does_not_lead_to_a_removed_device(veth):
    resolver = veth.server.start("injected print_when_neighbour_is_late", options="--adapter rxe")
    resolver.wait_for("removed")
    veth.server.admin("ip neighbour replace 10.77.0.200 lladdr 02:77:00:00:09:09 dev net0")
    resolver.finish()
