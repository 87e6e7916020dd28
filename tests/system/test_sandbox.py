"""Sandboxes that forbid new processes, or that lack the socket options which share the port."""
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from harness import wait_until
from harness.broker import brokers, kill_broker
from harness.host import has_other_users

LINGER = 2  # seconds that an unused broker stays


def test_broker_is_ready_for_a_program_that_may_start_no_process(network):
    """One host for each way in which a program may lose its hold on the broker, so that they wait together."""
    commands = {mode: f"uroce run sandboxed {mode}" for mode in ("plain", "close", "daemon")}
    commands["process 1"] = "unshare --pid --fork uroce run sandboxed wait"
    hosts = {mode: network.host() for mode in commands}
    programs = {mode: hosts[mode].start(command, device=False, user=0, stdin=subprocess.PIPE)
                for mode, command in commands.items()}
    for mode, program in programs.items():
        wait_until(lambda: "sandboxed" in program.stdout, f"the sandbox of {mode}")
    time.sleep(LINGER + 0.5)
    for program in programs.values():
        program.popen.stdin.close()
    for mode, program in programs.items():
        program.finish()
        wait_until(lambda: "made a QP" in program.stdout, f"a QP from {mode}")
        wait_until(lambda: not hosts[mode].pids(), "the broker to leave")


@pytest.mark.skipif(not has_other_users(), reason="this user namespace has one user")
def test_broker_that_is_only_reserved_makes_way_for_another_user(host):
    host.start("sandboxed plain", stdin=subprocess.PIPE).wait_for("^sandboxed")
    assert brokers(host)
    host.run("member", user=1)


def test_nested_run_in_another_network_namespace_ends_under_a_parent_that_waits_for_all(host):
    waits_for_all = "perl -e 'fork or exec q(uroce run true); 1 while wait > 0'"
    host.run(["unshare", "--net", "--pid", "--fork", "--mount-proc", "sh", "-c", f"exec {waits_for_all}"], user=0)
    host.run("unshare --net strace -f -o /dev/null uroce run true", user=0)


def test_broker_of_process_1_does_not_pass_for_the_program(host):
    host.start("unshare --pid --fork uroce run sandboxed plain", device=False, user=0,
               stdin=subprocess.PIPE).wait_for("^sandboxed")
    [broker] = brokers(host)
    assert "sandboxed" not in Path(f"/proc/{broker}/cmdline").read_text()


def test_stopped_broker_does_not_keep_a_program_from_starting(host):
    host.start("sandboxed plain", stdin=subprocess.PIPE).wait_for("^sandboxed")
    [broker] = brokers(host)
    os.kill(broker, signal.SIGSTOP)
    echo = host.run("echo started")
    os.kill(broker, signal.SIGCONT)
    assert (echo.stdout, echo.stderr) == ("started\n", "")


def test_qemu_listens_for_a_migration_in_its_sandbox(host):
    qemu = host.start("qemu-system-x86_64 -nodefaults -display none -S -incoming rdma:127.0.0.1:4444 "
                      "-sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny")
    qemu.wait_until(lambda: host.listens_for_rdma(4444), "a listener")


def start_without(host, lacking, command, **start):
    """The broker inherits the filter, since that comes before `uroce run`."""
    return host.start(f"refuse {lacking} uroce run {' '.join(host.options)} {command}", device=False, **start)


@pytest.mark.parametrize("lacking", ["steering", "peek_offset", "ignore_steering,ignore_peek_offset"])
def test_programs_run_without_socket_steering(linked_host, link, lacking):
    server = start_without(linked_host, lacking, "transfer -m mixed -n 20")
    server.wait_until(lambda: linked_host.listens(18515), "the server")
    start_without(linked_host, lacking, "transfer -m mixed -n 20 127.0.0.1").finish()
    server.finish()
    assert (linked_host.udp_datagrams() > 20) == (link == "wire")


def test_connections_outlive_a_broker_without_socket_steering(host):
    server = start_without(host, "steering", "connections serve :: 7000")
    server.wait_for("listening")
    held = start_without(host, "steering", "connections hold 127.0.0.1 7000")
    held.wait_for("ESTABLISHED")
    kill_broker(host)
    assert "ESTABLISHED" in start_without(host, "steering", "connections cycle 127.0.0.1 7000").finish().stdout
    server.kill()
    assert "DISCONNECTED" in held.finish().stdout
