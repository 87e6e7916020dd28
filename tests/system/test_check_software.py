"""--check finds nothing false in stock software, and does find what is hidden from its registration caches."""
import pytest

from harness import Pair
from harness.cm import run_cm, serve_cm
from harness.counters import check_moved, counters
from harness.recipes import AS_ROOT, recipe
from harness.software import FIO_PORT, check_fabric, check_ucx, check_ucx_connections
from test_check import findings
from test_software_mpi import write_script

CHECKED = {"UROCE_CHECK_REPORT": "findings"}


@pytest.fixture
def pair(host):
    host.env |= CHECKED
    yield Pair(host, host)
    assert findings(host) == []


def suppress(host, line):
    (host.folder / "suppressions").write_text(f"{line}\n")
    host.env["UROCE_CHECK_SUPPRESS"] = "suppressions"


@pytest.mark.parametrize("test, size", [("tag_bw", 1 << 20), ("ucp_get", 65536), ("tag_lat -E sleep", 8)])
def test_ucx(pair, test, size):
    check_ucx(pair, test, size)


@pytest.mark.parametrize("test, size", [("tag_bw", 1 << 20), ("ucp_fadd", 8)])
def test_newer_ucx(pair, newer, test, size):
    check_ucx(pair, test, size, program=newer / "bin/ucx_perftest")


def test_ucx_through_rdmacm(pair):
    check_ucx_connections(pair)


@pytest.mark.parametrize("endpoint", ["msg", "rdm", "dgram"])
def test_libfabric(pair, endpoint):
    if endpoint == "dgram":
        suppress(pair.server, "overlapping-receives:fi_pingpong  # it posts its one buffer twice")
    check_fabric(pair, endpoint)


def test_rping(pair):
    run_cm(pair, "rping -s -C 10 -V", "rping -c -C 10 -V -a {}")


@pytest.mark.parametrize("verb", ["write", "read", "send"])
def test_fio(pair, verb):
    suppress(pair.server, "leak:fio  # it frees few of its objects")
    job = f"fio --name=job --ioengine=rdma --port={FIO_PORT} --bs=64k --size=4m"
    server = serve_cm(pair.server, f"{job} --rw=read --iodepth=64")
    client = pair.client.run(f"{job} --rw=write --iodepth=8 --verb={verb} --hostname={pair.address}",
                             options="--log info")
    check_moved(4 << 20, server.finish(), client)


def run_mpi(host, heading, command):
    write_script(host.folder / "program", f"exec {command}")
    job = host.run(*recipe(heading), device=False, env=AS_ROOT | CHECKED | {"UROCE_LOG": "info", "TMPDIR": host.folder})
    assert "agree" in job.stdout and counters(job)["sent_bytes"] >= 8 << 20


MPI = ["Open MPI on one host", "Open MPI over libfabric", "Open MPI's openib"]


@pytest.mark.parametrize("heading, command", [(MPI[0], "mpi_check 1048576"), *((each, "mpi_cache") for each in MPI)])
def test_open_mpi(pair, heading, command):
    run_mpi(pair.server, heading, command)


def test_a_cache_that_misses_a_call_is_caught(host):
    run_mpi(host, MPI[0], "mpi_cache hidden")
    assert any("after madvise" in finding["message"] for finding in findings(host))
