"""Careless programs, rights that are taken back, peers that stop or die, shortages, limits and restricted machines."""
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from harness import Pair, wait_until
from harness.broker import brokers, kill_broker
from harness.cm import run_cm

ROOT = Path(__file__).parents[2]
CASES = {source.stem: re.findall(r"^CASE\((\w+)\)", source.read_text(), re.MULTILINE)
         for source in sorted((ROOT / "tests/programs/robustness").glob("*.c"))}
SHARED_MEMORY_CASES = CASES.pop("costs")
STOP_SECONDS = float(os.environ.get("STOP_SECONDS", 0.5))
TRANSFER = "transfer -m mixed,large -n 20 -s 300000"


@pytest.mark.parametrize("case", sum(CASES.values(), []))
def test_case(linked_host, case):
    linked_host.run(["robustness", case], timeout=180)


@pytest.mark.parametrize("case", SHARED_MEMORY_CASES)
def test_shared_memory_case(host, case):
    host.run(["robustness", case])


def test_fork_beside_an_allocator_with_fork_handlers(host):
    case = "a_fork_while_threads_are_in_verbs_leaves_both_processes_working"
    for order in "libjemalloc.so.2:$LD_PRELOAD", "$LD_PRELOAD:libjemalloc.so.2":
        host.run(["sh", "-c", f"LD_PRELOAD={order} exec robustness {case}"], env={"MALLOC_CONF": "tcache:false"})


@pytest.mark.parametrize("resource", ["memory", "kernel", "descriptors"])
def test_each_allocation_may_fail(linked_host, resource):
    assert int(linked_host.run(["starve", resource]).stdout.split()[0]) > 15


def test_documented_limits_are_the_reported_ones(host):
    reported = dict(re.findall(r"^\s+(max_\w+):\s+(\d+)$", host.run("ibv_devinfo -v").stdout, re.MULTILINE))
    rows = re.findall(r"^\| (`max_.*`) \| ([\d,]+) \|$", (ROOT / "docs/verbs.md").read_text(), re.MULTILINE)
    documented = {name: value.replace(",", "") for names, value in rows for name in re.findall(r"\w+", names)}
    assert {"max_qp", "max_mr", "max_qp_wr", "max_cqe"} <= documented.keys()
    assert documented == {name: reported[name] for name in documented}


class Steady:
    """Both ends of tests/programs/steady.c, with traffic flowing."""

    def __init__(self, pair, timeout):
        self.ends = pair.start("steady", stdin=subprocess.PIPE, bufsize=0, env={"QP_TIMEOUT": str(timeout)})
        self.check_flow("started")

    def check_flow(self, word):
        for end in self.ends:
            end.popen.stdin.write(f"{word}\n".encode())
            end.wait_for(f"^{word}$")

    def finish(self):
        self.check_flow("finished")
        for end in self.ends:
            end.popen.stdin.close()
        for end in self.ends:
            end.finish()


def kill_brokers_under_traffic(pair):
    traffic = Steady(pair, timeout=18)
    for host in pair.server, pair.client:
        wait_until(lambda: brokers(host), "a broker")
        kill_broker(host)
        traffic.check_flow(f"killed {len(traffic.ends[0].stdout)}")
    traffic.finish()


def test_traffic_on_one_host_outlives_the_broker(local):
    kill_brokers_under_traffic(local)


def test_traffic_between_hosts_outlives_the_brokers(veth):
    kill_brokers_under_traffic(veth)


def test_peer_held_in_a_debugger(local):
    """The retries of these QPs last for an eighth of a second."""
    traffic = Steady(local, timeout=12)
    pid = traffic.ends[0].pid
    debugger = local.server.run(["gdb", "-nx", "-batch", "-readnever", "-iex", "set auto-solib-add off", "-p", pid,
                                 "-ex", f"shell sleep {STOP_SECONDS}; grep -h State /proc/{pid}/task/*/status"],
                                device=False, user=0, timeout=STOP_SECONDS + 60)
    assert set(re.findall(r"^State:\s+(\w)", debugger.stdout, re.MULTILINE)) == {"t"}
    traffic.finish()


def flap(pair):
    server, client = pair.start("flap")
    server.wait_for("^ready")
    pair.server.admin(f"ip link set {pair.server.netdev} down")
    server.wait_for("^down")
    pair.server.admin(f"ip link set {pair.server.netdev} up")
    server.finish()
    client.finish()


def test_loopback_goes_down_and_up(local):
    flap(local)


def test_cable_goes_down_and_up(veth):
    flap(veth)


@pytest.mark.parametrize("first_call", ["query", "use"])
def test_port_comes_up_after_a_fork(host, first_call):
    host.admin("sysctl -w net.ipv6.conf.lo.disable_ipv6=1")
    host.admin("ip link set lo down")
    program = host.start(["heir", first_call], stdin=subprocess.PIPE)
    program.wait_for("^ready")
    host.admin("ip link set lo up")
    program.popen.stdin.close()
    program.finish()


@pytest.mark.parametrize("address, scope", [("10.77.0.1", ""), ("fe80::1", "%net0")])
def test_interface_is_deleted_and_made_anew(linked_host, address, scope):
    host = linked_host
    host.options += ["--netdev", "net0"]

    def make_interface():
        host.admin("ip -batch -", f"""link add net0 type veth peer name net1
            link set net0 addrgenmode none
            link set net0 up
            link set net1 up
            link show net0
            address add {address}/24 dev net0 {"nodad" if scope else ""}\n""")
        wait_until(lambda: f"local {address} " in host.admin("ip route show table all"), "the address's route")

    make_interface()
    program = host.start("remade", stdin=subprocess.PIPE)
    program.wait_for("^ready")
    host.admin("ip link delete net0")
    make_interface()
    # While the program runs, the broker also has the old interface's sockets.
    run_cm(Pair(host, host), f"rping -s -C 1 -a {address}{scope}", f"rping -c -C 1 -a {address}{scope}")
    program.popen.stdin.close()
    program.finish()


def test_nothing_is_left_after_sigkill_in_mid_transfer(linked_host, stage):
    host = linked_host
    # The host has its own mounts, so these show only its files. The build stays in reach under the new /tmp.
    host.admin(["sh", "-ec", f"""exec 3<{stage}; mount -t tmpfs none /dev/shm; mount -t tmpfs none /tmp
                mkdir -p {stage} {host.folder}; mount -c --bind /proc/self/fd/3 {stage}"""])
    listing = "find /tmp /dev/shm -xdev"
    before = host.admin(listing)
    for process in Pair(host, host).start("ib_write_bw -D 60"):
        process.wait_until(lambda: len(list(Path(f"/proc/{process.pid}/fd").iterdir())) > 12, "a QP")
    for process in host.processes:
        process.kill(signal.SIGKILL)
    wait_until(lambda: not host.pids(), "the broker to leave")
    assert host.admin(listing) == before


@pytest.mark.parametrize("refused", ["gso,gro", "process_vm_writev,process_vm_readv,ptrace", "memfd_create", "ipv6",
                                     "sendmmsg,recvmmsg,timerfd_create",
                                     "getrandom,sched_setattr,sched_getattr,madvise,prctl"])
def test_refused_system_calls(local, refused):
    local.run(f"refuse {refused} {TRANSFER}")
    if refused == "memfd_create":
        assert local.server.udp_datagrams() > 20


@pytest.mark.parametrize("refused, named", [("epoll_create1", "epoll_create1"), ("eventfd2", "eventfd"),
                                            ("clone,clone3", "pthread_create")])
def test_refused_system_call_that_the_device_needs_is_named(host, refused, named):
    process = host.run(f"refuse {refused} member", status=1)
    assert f"cannot start the device: {named}: Operation not permitted; the sandbox's seccomp" in process.stderr


@pytest.mark.parametrize("refused", ["gso", "gro"])
def test_offload_refused_at_one_end(veth, refused):
    veth.run(f"refuse {refused} {TRANSFER}", TRANSFER)


def test_limit_on_file_size_leaves_no_room_for_a_ring(host):
    Pair(host, host).run(f"prlimit --fsize=100000 {TRANSFER}")
    assert host.udp_datagrams() > 20


def test_read_only_root_without_ipv6(local):
    local.server.admin("sysctl -w net.ipv6.conf.all.disable_ipv6=1")
    for path in "/", "/tmp", "/dev/shm":
        folder = local.server.admin(f"findmnt -no TARGET -T {path}").split()[0]
        local.server.admin(f"mount -o remount,bind,ro {folder}")
    local.server.run("touch /tmp/file", device=False, status=1)
    local.run(TRANSFER)


def test_user_namespace_of_an_ordinary_user(linked_host):
    enter = ["unshare", "--user", "--map-root-user", "--net", "--pid", "--fork"]
    if linked_host.run([*enter, "true"], device=False, status=None).status:
        pytest.skip("this machine gives ordinary users no namespaces")
    script = "ip link set lo up && robustness a_stopped_peer_does_not_break_the_connection"
    linked_host.run([*enter, "sh", "-c", script], env={"STOP_SECONDS": "0.7"})


def test_checks_survive_a_bad_region_in_a_thread_that_blocks_every_signal(host):
    host.run(["robustness", "a_first_post_with_every_signal_blocked_survives_a_bad_region"], env={"UROCE_CHECK": "on"})
