"""`uroce stat`, and `uroce top` in tmux."""
import contextlib
import json
import re
import shutil
import signal
import socket
from pathlib import Path

import pytest

from harness import wait_until
from harness.host import has_other_users
from harness.patient import Patient
from test_access import CONTROL_INSPECT

HOSTILE_NAME = 'é\x1b[2J") T \n%s'
ESCAPED_NAME = r'é\x1b[2J") T \x0a%s'


def stat(host, arguments="", **run):
    output = host.run(f"uroce stat --json {arguments}", device=False, **run).stdout
    return {process["pid"]: process for process in json.loads(output)["processes"]}


def stop(patient):
    patient.process.kill(signal.SIGSTOP)
    wait_until(lambda: ") T " in Path(f"/proc/{patient.pid}/stat").read_text(), "the process to stop")


def hostile_patient(host, stage):
    (host.folder / HOSTILE_NAME).symlink_to(stage / "programs/patient")
    return Patient(host, program=f"./{HOSTILE_NAME}")


class Top:
    def __init__(self, host, columns=120, lines=20):
        if not shutil.which("tmux"):
            pytest.skip("needs tmux")
        self.host = host
        self.tmux("new-session", "-d", "-x", columns, "-y", lines, "uroce top; echo status $?; read line")

    def tmux(self, *words):
        return self.host.run(["tmux", "-u", "-S", "tmux", *words], device=False, env={"SHELL": "/bin/sh"}).stdout

    def wait_for(self, pattern):
        return wait_until(lambda: re.search(pattern, self.tmux("capture-pane", "-p"), re.MULTILINE), pattern, 30)


def test_stat_shows_a_running_transfer(local, link):
    server, client = local.start("ib_write_bw -D 60 -t 8", options="--fault rate=100Mbit,drop=5%:opcode=write")

    def sender():
        process = stat(local.client).get(client.pid)
        return process and any(qp["counters"]["resent_pkts"] for qp in process["qps"]) and \
            process["bytes_per_second"]["sent"] and process
    process = client.wait_until(sender, "a rate and resends")
    qp, = process["qps"]
    assert (process["name"], process["status"], qp["type"], qp["state"]) == ("ib_write_bw", "running", "RC", "RTS")
    assert process["faults"].startswith("rate=100Mbit")
    assert qp["peer"] == {"qp": stat(local.server)[server.pid]["qps"][0]["qp"], "address": "127.0.0.1",
                          "pid": server.pid, "link": "shm" if link == "shm" else "udp"}
    assert qp["send_queue"]["used"] <= qp["send_queue"]["size"] >= 8
    table = local.client.run("uroce stat", device=False).stdout
    assert re.search(rf"^ 0x{qp['qp']:06x} RC +RTS +0x{qp['peer']['qp']:06x} 127.0.0.1 pid {server.pid} ", table, re.M)


def test_stat_finds_every_fabric(host):
    assert stat(host) == {}
    assert "No process" in host.run("uroce stat", device=False).stdout
    usual, other = Patient(host), Patient(host, 0, options="--port 5000")
    assert {pid: process["port"] for pid, process in stat(host).items()} == {usual.pid: 4791, other.pid: 5000}
    assert list(stat(host, "--port 5000")) == [other.pid]
    assert len(stat(host, env={"UROCE_PORT": " "})) == 2
    assert list(stat(host, usual.pid)) == [usual.pid]
    assert stat(host)[usual.pid]["qps"][0]["receive_queue"]["used"] == 1


def test_other_users_can_neither_see_nor_change(host):
    if not has_other_users():
        pytest.skip("needs a second user")
    patient = Patient(host)
    assert stat(host, user=1) == {}
    assert "another user" in host.run(f"uroce fault {patient.pid} port down", device=False, user=1, status=1).stderr
    assert patient.ask("state") == "active"


def test_clients_that_stall_hold_nothing_up(host):
    patient = Patient(host, user=0)
    name = re.search(r"@(uroce/4791/control/\S+)", Path(f"/proc/{patient.pid}/net/unix").read_text())[1]
    with host.entered():
        clients = [socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(200)]
    for number, client in enumerate(clients):
        client.connect(f"\0{name}")
        if number % 4 >= 2:
            client.send(CONTROL_INSPECT)
        if number % 2:
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                client.send(b"\xff" * number * 50)
    assert stat(host, user=0)[patient.pid]["status"] == "running"
    assert patient.ask("write") == "success"
    for client in clients:
        client.close()


def test_many_qps_and_a_stopped_process(host):
    stopped, large = Patient(host), Patient(host, 16000)
    stop(stopped)
    processes = stat(host)
    assert processes[stopped.pid]["status"] == "stopped"
    assert len({qp["qp"] for qp in processes[large.pid]["qps"]}) == 16000
    top = Top(host)
    top.wait_for(r"2 processes, 16000 QPs")
    top.tmux("send-keys", "f")
    top.wait_for(rf"^{stopped.pid} patient  \(stopped\)")
    top.tmux("send-keys", "f", "End")
    top.wait_for(r"-16003 of 16003\)")
    stopped.process.kill(signal.SIGCONT)
    top.wait_for(r"16001 QPs")


def test_top_follows_changes_and_keeps_names_as_text(host, stage):
    top = Top(host)
    top.wait_for("No process")
    patient = hostile_patient(host, stage)
    top.wait_for(rf"^{patient.pid} {re.escape(ESCAPED_NAME)}  uroce0 on lo  1 QP")
    assert stat(host)[patient.pid]["name"] == ESCAPED_NAME
    assert ESCAPED_NAME in host.run("uroce stat", device=False).stdout
    patient.fault("fail all")
    top.wait_for(rf"^ {patient.qp} RC +ERR ")
    for columns, lines in ((3, 2), (80, 24)):
        top.tmux("resize-window", "-x", columns, "-y", lines)
    top.wait_for(r"PEER QP +SENDS .* RNR$")
    top.tmux("send-keys", "q")
    top.wait_for("status 0")


def test_top_needs_a_terminal(host):
    assert "uroce stat" in host.run("uroce top", device=False, status=1).stderr


def test_a_process_answers_again_after_a_shortage_of_descriptors(host):
    patient = Patient(host)
    host.run(f"prlimit --pid {patient.pid} --nofile=3:", device=False)
    assert stat(host)[patient.pid]["status"] == "not answering"
    host.run(f"prlimit --pid {patient.pid} --nofile=1024:", device=False)
    assert stat(host)[patient.pid]["status"] == "running"
    assert patient.ask("write") == "success"


def test_a_port_that_goes_down_in_a_shortage_of_descriptors_is_reported_afterwards(veth):
    host, patient = veth.server, Patient(veth.server, 0)
    host.run(f"prlimit --pid {patient.pid} --nofile=3:", device=False)
    host.admin("ip link set net0 down")
    host.run(f"prlimit --pid {patient.pid} --nofile=1024:", device=False)
    patient.process.wait_for("event: port error")


def test_the_lid_follows_the_address(veth):
    patient = Patient(veth.server, 0, options="--link ib")
    assert patient.ask("lid") == "0x1"
    veth.server.admin("ip -batch -", "address del 10.77.0.1/24 dev net0\naddress add 10.77.0.9/24 dev net0\n")
    patient.process.wait_for("event: LID change")
    wait_until(lambda: patient.ask("lid") == "0x9", "the new LID")


@pytest.mark.parametrize("fault, state", [("port down", "down"), ("fatal", "failed"), ("remove", "removed")])
def test_stat_shows_a_device_that_is_out_of_order(host, fault, state):
    patient = Patient(host)
    host.run(f"uroce fault {patient.pid} {fault}", device=False)
    assert stat(host)[patient.pid]["devices"][0]["state"] == state
    assert f"uroce0 on lo ({state})" in host.run("uroce stat", device=False).stdout
