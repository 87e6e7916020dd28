"""Stock software under each --adapter that has what it needs. `make test-adapters` runs every pairing."""
import functools
import os
import re
import resource

import pytest

from harness import Pair
from harness.cm import run_cm, serve_cm
from harness.counters import check_moved, counters
from harness.host import has_other_users
from harness.recipes import recipe
from harness.software import FIO_PORT, check_fabric, check_ucx, check_ucx_connections
from test_software_mpi import AS_ROOT, check_sizes, write_script

ADAPTERS = ["connectx", "e810", "thor", "rxe", "portable"]
INLINING = ["ib_send_lat", "ib_write_lat"]
EVERYTHING = bool(os.environ.get("UROCE_TEST_ALL_ADAPTERS"))


def perftest(program, *options):
    def run(pair):
        # Debian's perftest asks every Intel card for more inline data than an E810 has.
        inline = ["-I", "101"] if pair.server.env["UROCE_ADAPTER"] == "e810" and program in INLINING else []
        server, client = pair.run([program, "-F", "-n", "100", *inline, *options], options="--log info")
        size = int(re.search(r"^ (\d+) +100 +\S+", client.stdout, re.MULTILINE)[1])
        check_moved(0 if "atomic" in program else 100 * size, server, client)
        assert counters(server, client)["rcvd_pkts"] >= 100
    return run


def perftest_over_rdma_cm(pair):
    server = serve_cm(pair.server, "ib_write_bw -F -n 100 -R")
    client = pair.client.run(f"ib_write_bw -F -n 100 -R {pair.address}", options="--log info")
    check_moved(100 << 16, server.finish(), client)


def rping(pair):
    server, client = run_cm(pair, "rping -s -C 10 -V", "rping -c -C 10 -V -v -a {}")
    assert client.stdout.count("ping data") == 10 and counters(server)["rcvd_bytes"] >= 640


def fio(verb):
    def run(pair):
        job = f"fio --name=job --ioengine=rdma --port={FIO_PORT} --bs=64k --size=4m"
        server = serve_cm(pair.server, f"{job} --rw=read --iodepth=64")
        client = pair.client.run(f"{job} --rw=write --iodepth=8 --verb={verb} --hostname={pair.address}",
                                 options="--log info")
        check_moved(4 << 20, server.finish(), client)
    return run


def open_mpi(heading):
    def run(pair):
        host, largest = pair.server, 1 << 20
        write_script(host.folder / "program", f"exec mpi_check {largest}")
        env = AS_ROOT | {"UROCE_LOG": "info", "TMPDIR": host.folder}
        job = host.run(*recipe(heading), device=False, env=env)
        check_sizes(job, 2, largest)
        assert counters(job)["sent_bytes"] >= 8 * largest
    return run


# What to run, the adapters that lack what it needs, and those that every CI run tries.
JOBS = {
    "ib_send_bw": (perftest("ib_send_bw"), "", "thor"),
    "ib_send_bw-srq": (perftest("ib_send_bw", "--use-srq"), "e810", ""),
    "ib_send_bw-ud": (perftest("ib_send_bw", "-c", "UD", "-s", "1024"), "", ""),
    "ib_write_bw": (perftest("ib_write_bw"), "", "connectx"),
    "ib_write_bw-cm": (perftest_over_rdma_cm, "", ""),
    "ib_write_bw-uc": (perftest("ib_write_bw", "-c", "UC", "-s", "1024"), "e810 thor", ""),
    "ib_read_bw": (perftest("ib_read_bw"), "", "e810"),
    "ib_atomic_bw": (perftest("ib_atomic_bw"), "e810", "rxe"),
    "ib_send_lat": (perftest("ib_send_lat"), "", "portable"),
    "ib_send_lat-events": (perftest("ib_send_lat", "-e"), "", "connectx"),
    "ib_write_lat": (perftest("ib_write_lat"), "", ""),
    "ib_read_lat": (perftest("ib_read_lat"), "", ""),
    "ib_atomic_lat": (perftest("ib_atomic_lat"), "e810", ""),
    "rping": (rping, "", "connectx portable"),
    "ucx-tag": (lambda pair: check_ucx(pair, "tag_bw", 1 << 20), "e810", "connectx portable"),
    "ucx-put": (lambda pair: check_ucx(pair, "ucp_put_bw", 65536), "e810", ""),
    "ucx-get": (lambda pair: check_ucx(pair, "ucp_get", 65536), "e810", ""),
    "ucx-fadd": (lambda pair: check_ucx(pair, "ucp_fadd", 8), "e810", ""),
    "ucx-ud": (lambda pair: check_ucx(pair, "tag_bw", 65536, transports="ud_verbs"), "", "e810"),
    "ucx-rdmacm": (check_ucx_connections, "e810", ""),
    "libfabric-msg": (lambda pair: check_fabric(pair, "msg"), "", "e810"),
    "libfabric-rdm": (lambda pair: check_fabric(pair, "rdm"), "", "portable"),
    "libfabric-dgram": (lambda pair: check_fabric(pair, "dgram"), "", ""),
    "fio-write": (fio("write"), "", "thor"),
    "fio-read": (fio("read"), "", ""),
    "fio-send": (fio("send"), "", ""),
    "mpi-ucx": (open_mpi("Open MPI on one host"), "e810", "rxe"),
    "mpi-libfabric": (open_mpi("Open MPI over libfabric"), "", ""),
}


def pairings():
    """Neighbouring adapters take turns between one host and two, so that every job and adapter meets both."""
    for row, (job, (_, lacking, usual)) in enumerate(JOBS.items()):
        for column, adapter in enumerate(ADAPTERS):
            if adapter not in lacking.split() and (EVERYTHING or adapter in usual.split()):
                yield job, adapter, "host" if job.startswith("mpi") or (row + column) % 2 else "veth"


def lift_memlock_limit(hosts):
    """Root may pin any amount, even where the limit cannot be raised."""
    if resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] == resource.RLIM_INFINITY:
        return
    if not has_other_users():
        pytest.skip("needs root, or `ulimit -l unlimited`")
    for host in hosts:
        host.start = functools.partial(host.start, user=0)


@pytest.mark.parametrize("job, adapter, place", pairings())
def test_software(network, job, adapter, place):
    pair = network.veth() if place == "veth" else Pair(*[network.host()] * 2)
    for host in pair.server, pair.client:
        host.env["UROCE_ADAPTER"] = adapter
        if adapter in ("rxe", "portable"):
            host.env["FI_UNIVERSE_SIZE"] = "16"  # or rxm asks for a larger CQ than rxe has
    if job.startswith(("ucx", "libfabric", "mpi", "fio")):
        lift_memlock_limit({pair.server, pair.client})
    JOBS[job][0](pair)
