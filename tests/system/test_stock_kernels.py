"""uroce on Debian's own kernels, which have RDMA support of their own, as an ordinary user with default settings."""
import json
import re

import pytest

from conftest import LINK_OPTIONS
from harness.lab import check_all_to_all, check_one_rail_down, check_partition
from harness.recipes import slow

RPING = "rping -s -C 3 -V -a 127.0.0.1", "rping -c -C 3 -V -a 127.0.0.1"


@pytest.fixture
def guest(stock_machine):
    """The RDMA modules are on disk, and the kernel loads them if it is asked about RDMA."""
    yield stock_machine
    stock_machine.end_processes()


@pytest.fixture
def guest_with_modules(guest):
    """The modules are loaded, but there is no device."""
    guest.admin("/dev/modprobe -a rdma_ucm ib_uverbs; test -c /dev/infiniband/rdma_cm")
    return guest


@pytest.fixture
def guest_with_rxe(guest_with_modules):
    """A broker that lingers from an earlier test would keep rxe from its port."""
    guest_with_modules.admin("""while grep -q ':12B7 ' /proc/net/udp /proc/net/udp6; do sleep 0.1; done
                                /dev/modprobe rdma_rxe; rdma link add rxe0 type rxe netdev eth0""")
    yield guest_with_modules
    guest_with_modules.admin("if test -e /sys/module/rdma_rxe; then rdma link delete rxe0; rmmod rdma_rxe; fi")


def connect(guest, server_command, client_command, options=(), env=None):
    server = guest.start(server_command, options=[*options, "--log", "info"], env=env)
    server.wait_for("listening on RDMA port")
    client = guest.run(client_command, options=options, env=env)
    server.finish()
    return client


def links(guest, **start):
    listed = json.loads(guest.run("rdma -j link", **start).stdout)
    return [(link["ifname"], link["state"], link["netdev"]) for link in listed]


def test_the_settings_are_the_defaults(guest):
    script = "uname -r; id -un; cat /proc/sys/net/core/rmem_max; ulimit -l"
    release, *rest = guest.run(["sh", "-c", script], device=False).stdout.split()
    assert release.startswith(f"{guest.series}.") and rest == ["nobody", "212992", "8192"]


def test_demo(guest, link):
    """The demo moves the same amount of data however slow the machine is."""
    guest.run("uroce demo", device=False, env={"UROCE_WIRE": str(int(link == "wire"))}, timeout=300)


def test_doctor(guest):
    report = guest.run("uroce doctor", device=False).stdout
    assert re.search("^ok +rdma_cm", report, re.MULTILINE) and "FAIL" not in report


def test_rping(guest, link):
    connect(guest, *RPING, LINK_OPTIONS[link])


def test_ucmatose(guest, link):
    assert "test complete" in connect(guest, "ucmatose", "ucmatose -s 127.0.0.1", LINK_OPTIONS[link]).stdout


def test_perftest_over_rdma_cm(guest, link):
    command = "ib_write_bw -R -F -n 50"
    assert " 65536 " in connect(guest, command, f"{command} 127.0.0.1", LINK_OPTIONS[link]).stdout


def test_rdma_link(guest):
    assert links(guest) == [("uroce0", "ACTIVE", "lo")]


def test_lab_all_to_all(guest):
    check_all_to_all(guest, hosts=4, ranks=8, timeout=300)


@slow
@pytest.mark.parametrize("check", [check_partition, check_one_rail_down])
def test_lab_faults(guest, check):
    check(guest, timeout=300)


@slow
def test_lab_of_64_hosts_under_the_default_neighbour_limits(guest):
    assert guest.admin("cat /proc/sys/net/ipv4/neigh/default/gc_thresh3") == "1024\n"
    check_all_to_all(guest, hosts=64, ranks=64, timeout=900)
    assert "neighbor table overflow" not in guest.admin("dmesg")


def test_the_kernel_loads_its_modules_only_for_a_program_outside_uroce(guest):
    """This follows the tests that want the modules on disk, and shows that they were."""
    guest.admin("test ! -e /sys/module/ib_core")
    guest.run("rdma link", device=False)
    guest.admin("test -e /sys/module/ib_core")


def test_the_kernels_rdma_cm_is_not_used(guest_with_modules):
    connect(guest_with_modules, *RPING)


def test_the_newer_librdmacm(guest_with_modules, newer_rdma_core):
    connect(guest_with_modules, *RPING, env=newer_rdma_core)


def test_beside_rxe(guest_with_rxe):
    guest, other_port = guest_with_rxe, ["--port", "4792"]
    assert links(guest, device=False) == [("rxe0", "ACTIVE", "eth0")]
    assert links(guest, options=other_port) == [("uroce0", "ACTIVE", "lo")]
    seen = guest.run(["sh", "-c", "rdma resource; ibv_devices; ls /sys/class/infiniband"], options=other_port).stdout
    assert seen.count("uroce0") == 3 and "rxe" not in seen
    connect(guest, *RPING, [*other_port, "--wire"])


def test_rxe_holds_the_port_until_it_is_unloaded(guest_with_rxe):
    guest = guest_with_rxe
    for command in "uroce run true", "uroce doctor":
        process = guest.run(command, device=False, status=None)
        assert process.status and "--port" in process.output and "rmmod rdma_rxe" in process.output
    guest.admin("rdma link delete rxe0; rmmod rdma_rxe")
    guest.run("true")
