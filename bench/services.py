"""What services do and perftest does not: threads, servers that sleep, idling, and many processes on a host."""
import os
import re
import tempfile
from functools import partial
from pathlib import Path
from typing import Mapping, Optional, Sequence

from figures import KIB, Figures, Table, counter
from lab import Host

SECONDS = 0.3
MPI_RANKS = 16
MPI_TRANSPORTS = {
    "verbs": "-x UCX_TLS=rc_verbs,ud_verbs,self --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any",
    "tcp": "--mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo",
}


def named_figures(output: str) -> Figures:
    """The programs print a name and a number on each line."""
    return {name: float(value) for name, value in re.findall(r"^(\w+) ([\d.]+)$", output, re.MULTILINE)}


def two_cores() -> list[str]:
    return [str(core) for core in sorted(os.sched_getaffinity(0))[:2]]


class Services:
    def __init__(self, programs: Path, uroce: Sequence[str], host: Host) -> None:
        self.programs = programs
        self.uroce = uroce
        self.host = host

    def run(self, prefix: Sequence[str], program: str, *arguments: object,
            env: Optional[Mapping[str, str]] = None) -> str:
        return self.host.run([*prefix, str(self.programs / program), *map(str, arguments)], env)

    def instructions(self) -> Figures:
        count = 10_000
        with tempfile.NamedTemporaryFile("r") as profile:
            callgrind = ["valgrind", "--tool=callgrind", "--toggle-collect=measured",
                         f"--callgrind-out-file={profile.name}"]
            output = self.run([*self.uroce, *callgrind], "small_messages", 1, count)
        return {"": int(re.findall(r"Collected : (\d+)", output)[0]) / count}

    def threads(self, threads: int, *vectors: int) -> Figures:
        return {"": named_figures(self.run(self.uroce, "small_messages", threads, 300_000, *vectors))["rate"]}

    def rpc(self, transport: str, wait: str, connections: int, *placement: str) -> Figures:
        """One connection gives half a round trip, as perftest does. More give their rate, and whole round trips."""
        prefix = self.uroce if transport == "verbs" else []
        found = named_figures(self.run(prefix, "rpc", transport, wait, connections, SECONDS, *placement))
        if connections == 1:
            return {"": found["mean"] / 2, ".p99": found["p99"] / 2}
        return {"": found["rate"], ".p99": found["p99"]}

    def datagrams(self, env: Mapping[str, str]) -> Figures:
        found = named_figures(self.run([*self.uroce, "--wire"], "ud_stream", 4 * KIB, SECONDS, env=env))
        return {"": found["bandwidth"], ".percent_lost": found["percent_lost"]}

    def idle(self, options: Sequence[str]) -> Figures:
        return {"": named_figures(self.run([*self.uroce, *options], "idle", 1))["percent"]}

    def shared_megabytes(self) -> Figures:
        """With their headers, each pair's messages would go round a ring of 512 KiB."""
        output = self.run(self.uroce, "all_pairs", 64, 512, KIB)
        if not counter(output, "shm_sent_bytes") >= 64 * 63 * 512 * KIB:
            raise RuntimeError("the messages did not go through shared memory")
        committed: dict[str, int] = {}
        for mapping, size in re.findall(r"^mapping (\S+) (\d+)$", output, re.MULTILINE):
            committed[mapping] = max(int(size), committed.get(mapping, 0))
        return {"": sum(committed.values()) / 1e6}

    def mpi(self, transport: str) -> Figures:
        mpirun = (f"taskset -c {','.join(two_cores())} mpirun --allow-run-as-root -n {MPI_RANKS} --oversubscribe "
                  f"--bind-to none --mca mpi_yield_when_idle 1 {MPI_TRANSPORTS[transport]}").split()
        output = self.run([*self.uroce, *mpirun] if transport == "verbs" else mpirun, "mpi_ranks", 1)
        found = named_figures(output)
        if transport == "verbs" and counter(output, "sent_bytes") < MPI_RANKS * found["bytes"]:
            raise RuntimeError("MPI did not send its messages through uroce")
        return {"": found["mean"]}

    def threading(self) -> Table:
        return {"shm.instructions": self.instructions,
                "shm.threads.2": partial(self.threads, 2),
                "shm.threads.1": partial(self.threads, 1),
                "shm.threads.2_on_vector_0": partial(self.threads, 2, 1)}

    def sleeping(self, place: str) -> Table:
        """`place` is "apart" or "anywhere"."""
        placement = ["apart"] if place == "apart" else []
        return {f"tcp.{place}.block": partial(self.rpc, "tcp", "block", 1, *placement),
                f"shm.{place}.block": partial(self.rpc, "verbs", "block", 1, *placement),
                f"shm.{place}.epoll": partial(self.rpc, "verbs", "epoll", 1, *placement),
                f"shm.{place}.rpc": partial(self.rpc, "verbs", "epoll", 64, *placement),
                f"tcp.{place}.rpc": partial(self.rpc, "tcp", "epoll", 64, *placement)}

    def crowded(self) -> Table:
        return {"tcp.mpi": partial(self.mpi, "tcp"),
                "shm.mpi": partial(self.mpi, "verbs"),
                "shm.all_pairs_megabytes": self.shared_megabytes}
