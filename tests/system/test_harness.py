"""The harness keeps the promises that other tests rest on."""
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from harness import TIMEOUT, Network, stacks, wait_until
from harness.host import has_other_users


def udp_socket(host):
    with host.entered():
        made = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    made.bind((host.ipv4, 4791))
    made.settimeout(10)
    return made


def test_programs_run_as_nobody_with_only_loopback(host):
    if not has_other_users():
        pytest.skip("becoming another user needs root")
    assert host.run("id -un", device=False).stdout == "nobody\n"
    assert host.run("ip -brief link show up", device=False).stdout.split()[0::4] == ["lo"]


def test_loss_applies_to_single_packets_of_a_batch(veth):
    udp_segment = 103
    veth.lose(100)
    with udp_socket(veth.client) as sender:
        sender.setsockopt(socket.SOL_UDP, udp_segment, 100)
        sender.sendto(bytes(1000), (veth.address, 4791))
    assert veth.server.dropped() == 10


def test_a_bridge_carries_the_first_packet(network):
    first, _, last = network.bridge(3)
    with udp_socket(first) as sender, udp_socket(last) as receiver:
        sender.sendto(b"hello", (last.ipv4, 4791))
        assert receiver.recv(10) == b"hello"
    assert first.udp_datagrams() == 1


def test_closing_ends_processes_that_left_their_parent(namespaces, stage):
    network = Network(stage)
    host = network.host()
    host.run("setsid --fork sleep 100", device=False)
    assert len(host.pids()) == 1
    network.close()
    assert not host.pids()


def test_a_test_that_times_out_shows_every_thread_of_its_processes(namespaces, build, tmp_path):
    (tmp_path / "test_inner.py").write_text("""
from harness.cm import start_server
def test_hangs(host):
    start_server(host).finish(timeout=0)
def test_fails(host):
    assert start_server(host).status == 0
""")
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    command = [sys.executable, "-m", "pytest", f"--build={build}", "--tb=short", "test_inner.py"]
    output = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(Path(__file__).parent)},
                            capture_output=True, text=True, timeout=2 * TIMEOUT).stdout
    assert "2 failed" in output and output.count("- Stacks -") == 1, output
    server, broker = re.split(r"^process \d+: ", output, flags=re.MULTILINE)[1:]
    assert server.startswith("connections serve") and "Thread 2 " in server
    assert re.search(r"^#.* rdma_get_cm_event ", server, re.MULTILINE)
    assert re.search(r"^#.* at .*src/broker/", broker, re.MULTILINE)


def test_ctest_starts_every_c_test_under_the_stack_printer(build):
    listed = json.loads(subprocess.check_output(["ctest", "--show-only=json-v1"], cwd=build))["tests"]
    commands = [test["command"] for test in listed if any(build in Path(word).parents for word in test["command"])]
    assert commands and all(any(word.endswith("/stacks.py") for word in command) for command in commands)


def test_the_stack_printer_shows_a_slow_program_and_its_child(host):
    command = [sys.executable, "-I", "-", 0.5, "sh", "-c", "sleep 100; exit 3"]
    with open(stacks.__file__) as script:
        printer = host.start(command, device=False, stdin=script)
    child = printer.wait_for(r"^process (\d+): sleep 100\nThread 1 .*\n#0 .*nanosleep")[1]
    os.kill(int(child), signal.SIGKILL)
    assert "sh -c sleep 100" in printer.finish(3).stdout


@pytest.mark.parametrize("script, status", [("true", 0), ("exit 1", 1), ("kill -KILL $$", 137)])
def test_the_stack_printer_passes_on_the_result(script, status):
    result = subprocess.run([sys.executable, "-I", stacks.__file__, "60", "sh", "-c", script], capture_output=True)
    assert result.returncode == status and b"still running" not in result.stdout


def test_the_guest_has_soft_roce_and_its_link_can_lose_packets(rxe):
    assert "rxe0" in rxe.run("ibv_devices").stdout
    rxe.drop(100)
    with udp_socket(rxe.peer) as sender:
        sender.sendto(b"lost", (rxe.ipv4, 4791))
    wait_until(lambda: rxe.dropped() == 1, "the datagram, which leaves once the guest has answered ARP")
