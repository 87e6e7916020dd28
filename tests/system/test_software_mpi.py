"""Open MPI, started by the lines of docs/recipes.md."""
import re
import shlex

import pytest

from harness.counters import counters, counters_by_process
from harness.host import NOBODY
from harness.recipes import AS_ROOT, recipe

LARGEST = 16 << 20


def write_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def remote_shell(folder, hosts, log):
    """Stands in for ssh: runs a command on the named host, under a name of its own and with a fresh environment."""
    lines = ["host=$1; shift; case $host in"]
    for number, host in enumerate(hosts):
        environment = [f"{name}={value}" for name, value in (host.env | {"TMPDIR": folder, "UROCE_LOG": log}).items()]
        login = shlex.join([*host._enter(NOBODY), "env", "-i", *environment])
        lines.append(f"""{host.ipv4}) exec unshare --uts sh -c 'hostname node{number} && exec "$@"' - """
                     f"""{login} sh -c "$*";;""")
    return write_script(folder / "remote-shell", "\n".join([*lines, "esac; exit 255"]))


def check_sizes(job, ranks, largest):
    sizes = [int(size) for size in re.findall(rf"^{ranks} ranks agree on (\d+) bytes", job.stdout, re.MULTILINE)]
    assert (sizes[0], sizes[-1]) == (1, largest)


@pytest.mark.parametrize("loss", [0, 1], ids=["lossless", "1-percent-loss"])
def test_eight_ranks_on_four_hosts(network, loss):
    *hosts, launcher = network.bridge(5, mtu=9000)
    for host in hosts if loss else []:
        host.send_single_packets()
        host.drop(loss)
    write_script(network.folder / "program", "exec mpi_check")
    env = AS_ROOT | {"OMPI_MCA_plm_rsh_agent": remote_shell(network.folder, hosts, "info"), "TMPDIR": network.folder}
    env["OMPI_MCA_orte_leave_session_attached"] = "1"  # or a daemon that fails to start says nothing

    job = launcher.run(*recipe("Open MPI on several hosts"), device=False, user=0, env=env, timeout=300)
    check_sizes(job, 8, LARGEST)
    ranks = counters_by_process(job).values()
    assert len(ranks) == 8
    # A put, a get, an accumulate, an allreduce and half of an alltoall leave the host.
    assert all(rank["sent_bytes"] - rank["shm_sent_bytes"] >= 4 * LARGEST for rank in ranks), ranks
    if loss:
        assert all(host.dropped() > 50 for host in hosts)
        assert counters(job)["resent_pkts"] > 200


def test_eight_ranks_in_a_lab(host):
    largest = 1 << 20
    write_script(host.folder / "program", f"exec mpi_check {largest}")
    job = host.run(*recipe("MPI in a lab"), device=False, env=AS_ROOT | {"UROCE_LOG": "info"}, timeout=300)
    check_sizes(job, 8, largest)
    ranks = counters_by_process(job).values()
    assert len(ranks) == 8 and all(rank["sent_bytes"] - rank["shm_sent_bytes"] >= 4 * largest for rank in ranks), ranks


@pytest.mark.parametrize("log", ["warn", "info"])
@pytest.mark.parametrize("heading", ["Open MPI on one host", "Open MPI over libfabric", "Open MPI's openib"])
def test_two_ranks_on_one_host(host, heading, log):
    largest = 1 << 20
    write_script(host.folder / "program", f"exec mpi_check {largest}")
    env = AS_ROOT | {"UROCE_LOG": log, "TMPDIR": host.folder}
    job = host.run(*recipe(heading), device=False, env=env)
    check_sizes(job, 2, largest)
    assert counters(job)["sent_bytes"] >= 8 * largest if log == "info" else job.stderr == ""
