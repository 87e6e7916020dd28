"""Fixtures. Each test gets network namespaces of its own, so any number can run at once."""
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import Network, Pair
from harness.network import public_folder
from harness.process import TimedOut
from harness.rxe import MTU, Guest, StockGuest
from harness.stacks import stacks_of
from harness.temporary import private_temporary_folders

LINK_OPTIONS = {"shm": [], "wire": ["--wire"]}
TIMEOUTS = (TimedOut, TimeoutError, subprocess.TimeoutExpired)


def pytest_addoption(parser):
    parser.addoption("--build", type=Path, default=Path(__file__).parents[2] / "build", help="the build to test")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    """pytest's own folder has a fixed name in /tmp, which something else may have taken."""
    if not config.option.basetemp:
        folder = tempfile.TemporaryDirectory(prefix="uroce-pytest-")
        config.add_cleanup(folder.cleanup)
        config.option.basetemp = f"{folder.name}/tests"


def virtual_machine_of(item):
    if "stock_machine" in item.fixturenames:
        return "linux-" + item.callspec.params["stock_machine"]
    return "rxe" if "rxe_machine" in item.fixturenames else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The tests that need a virtual machine go first and to one worker, so that it boots once."""
    for item in items:
        if machine := virtual_machine_of(item):
            item.add_marker(pytest.mark.xdist_group(machine))
    items.sort(key=lambda item: not virtual_machine_of(item))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item, call):
    """After a timeout, shows where the hosts' processes are. They live until the fixtures are torn down."""
    report = (yield).get_result()
    network = item.funcargs.get("network")
    if network and report.failed and call.excinfo and call.excinfo.errisinstance(TIMEOUTS):
        pids = sorted(pid for host in network.hosts for pid in host.pids())
        report.longrepr.addsection("Stacks", stacks_of(pids))


@pytest.fixture(scope="session", autouse=True)
def temporary_folders(build, tmp_path_factory):
    """Stock programs use fixed names there, as perftest does /tmp/xrc_domain, so tests do not see the machine's."""
    needed = [Path(__file__), Path.cwd(), Path.home() / ".cache", build, build / "newer-rdma-core",
              tmp_path_factory.getbasetemp()]
    with private_temporary_folders(needed):
        yield


@pytest.fixture(scope="session")
def build(request):
    return request.config.getoption("--build").resolve()


@pytest.fixture(scope="session")
def stage(build, temporary_folders):
    """A copy of the build that `nobody` can read: bin/, lib/ and the test programs in programs/."""
    folder = public_folder(0o755)
    for name, source in (("bin", "bin"), ("lib", "lib"), ("programs", "tests/programs/bin")):
        if (build / source).is_dir():
            shutil.copytree(build / source, folder / name, symlinks=True)
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def namespaces():
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("making network namespaces needs root, or user namespaces and `make test`")


@pytest.fixture
def network(namespaces, stage):
    made = Network(stage)
    yield made
    made.close()


@pytest.fixture
def host(network):
    """One host with only lo up."""
    return network.host()


@pytest.fixture(params=LINK_OPTIONS)
def link(request):
    """Runs a test twice: over the default link between processes of one host, and with --wire."""
    return request.param


@pytest.fixture
def linked_host(network, link):
    """One host with only lo up, once for each link."""
    return network.host(LINK_OPTIONS[link])


@pytest.fixture
def local(linked_host):
    """A server and a client on one host, once for each link."""
    return Pair(linked_host, linked_host)


@pytest.fixture
def veth(network):
    """A server and a client on two hosts, over IPv4 at MTU 1500. network.veth() makes other kinds."""
    return network.veth()


@pytest.fixture(params=[(1500, 4), (1500, 6), (9000, 4), (9000, 6)], ids=lambda kind: "mtu{}-ipv{}".format(*kind))
def remote(request, network):
    """A server and a client on two hosts, once for each common MTU and IP version."""
    mtu, version = request.param
    return network.veth(mtu, ipv6=version == 6)


@pytest.fixture(scope="session")
def virtual_machines(namespaces):
    if platform.machine() != "x86_64" or not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        pytest.skip("a guest needs an x86-64 machine and access to /dev/net/tun")


@pytest.fixture(scope="module", params=["6.1", "6.12"])
def stock_machine(request, virtual_machines, stage):
    """A guest with each of Debian 12's kernels."""
    network = Network(stage)
    try:
        yield StockGuest(network, request.param)
    finally:
        network.close()


@pytest.fixture(scope="session")
def rxe_machine(virtual_machines, stage):
    network = Network(stage)
    try:
        yield Guest(network)
    finally:
        network.close()


@pytest.fixture
def rxe(rxe_machine, network):
    """The Soft-RoCE guest, 10.77.0.2. Its `peer` is a fresh host of ours on the same switch, 10.77.0.1."""
    rxe_machine.peer = network.plug(rxe_machine.switch, 1, MTU)
    # Either end can stall for seconds, and rxe may send the wrong packets after two timeouts; see docs/verbs.md.
    rxe_machine.env["QP_TIMEOUT"] = rxe_machine.peer.env["QP_TIMEOUT"] = "19"
    yield rxe_machine
    rxe_machine.reset()


@pytest.fixture(params=["uroce_serves", "rxe_serves"])
def with_rxe(request, rxe):
    """A server and a client of which one is Soft-RoCE, once each way round."""
    return Pair(rxe.peer, rxe) if request.param == "uroce_serves" else Pair(rxe, rxe.peer)


@pytest.fixture(scope="session")
def newer(build, stage):
    """A copy of conda-forge's rdma-core, UCX and libfabric. Its programs find its libraries by themselves."""
    if not (build / "newer-rdma-core/bin/ucx_perftest").exists():
        pytest.skip("newer releases need micromamba on the PATH of `make test`")
    for folder in ("bin", "lib"):
        shutil.copytree(build / "newer-rdma-core" / folder, stage / "conda" / folder, symlinks=True)
    subprocess.run(["chmod", "-R", "a+rX", stage / "conda"], check=True)
    return stage / "conda"


@pytest.fixture(scope="session")
def newer_rdma_core(build, stage):
    """The environment that makes a program load conda-forge's rdma-core instead of Debian's."""
    if not (stage / "programs/flush").exists():
        pytest.skip("a newer rdma-core needs micromamba on the PATH of `make test`")
    shutil.copytree(build / "newer-rdma-core/lib", stage / "newer", symlinks=True)
    subprocess.run(["chmod", "-R", "a+rX", stage / "newer"], check=True)
    return {"LD_LIBRARY_PATH": str(stage / "newer")}


@pytest.fixture(scope="session")
def old_release(build, stage):
    if not (build / "old-release/lib/uroce/liburoce.so").exists():
        pytest.skip("`make test` builds the old release only where git history has it")
    for name in ("bin", "lib"):
        shutil.copytree(build / "old-release" / name, stage / "old" / name)
    subprocess.run(["chmod", "-R", "a+rX", stage / "old"], check=True)
    return stage / "old"
