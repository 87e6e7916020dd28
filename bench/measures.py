"""Everything that is measured. Latencies are in microseconds, bandwidths in GB/s and rates in millions a second."""
import os
import re
from functools import partial
from pathlib import Path
from typing import Mapping, Optional, Sequence

from figures import KIB, MIB, Figures, Table, counter
from lab import TIMEOUT, Host, cable, run_pair, stop
from paths import path_measures
from services import Services, two_cores
from startup import startup_measures

LATENCY_SIZES = (8, 512, 4 * KIB, 64 * KIB)
BANDWIDTH_SIZES = (512, 4 * KIB, 64 * KIB, MIB)
CHECKED_SIZES = (8, 64 * KIB)
LOSSES = (0, 0.1, 1, 5)
LINKS: dict[str, list[str]] = {"shm": [], "wire": ["--wire"]}
PROTOCOLS: dict[str, list[str]] = {"plain": ["--extensions", "off"], "tid": []}
PEERS = {"shm": ("shm", "posix,cma"), "wire": ("tcp", "tcp")}  # the name in a row, and UCX_TLS
PROBES = {"shm": ("cma_lat", "cma_bw"), "wire": ("wakeup_lat", "udp_gso_bw_4k")}
SMALL_BUFFER = {"UROCE_RCVBUF": str(208 * KIB)}
# These take long, and their figures do not depend on the machine's speed.
FIRST_ROUND_ONLY = ("path.", "shm.instructions", "shm.all_pairs_megabytes")


def iterations(size: int, fast: bool) -> int:
    """About a third of a second's worth."""
    return min((3000 if fast else 1000) * MIB // size, 1_500_000 if fast else 100_000)


def latency_iterations(size: int, fast: bool) -> int:
    return min(iterations(size, fast) // 10, 100_000)


class Measures:
    def __init__(self, build: Path, product: Path) -> None:
        """The benchmark's programs come from `build`, and uroce from `product`."""
        self.build = build
        self.uroce = [str(product / "bin/uroce"), "run", "--log", "info"]
        self.host = Host()
        self.local = self.host, self.host
        self.veth = cable()
        self.services = Services(build / "bench", self.uroce, self.host)

    def probe(self, name: str) -> Figures:
        return {"": float(self.host.run([str(self.build / "bench/limits"), name]).split()[1])}

    def perftest(self, options: list[str], tool: str, size: int, count: int, hosts: tuple[Host, Host],
                 env: Optional[Mapping[str, str]] = None, flags: Sequence[str] = (),
                 cores: Sequence[str] = ()) -> tuple[list[float], str]:
        """`cores` are the server's and the client's."""
        argv = [tool, *flags, "-F", "-s", str(size), "-n", str(count)]
        if tool.endswith("_bw"):
            argv += ["--noPeak", "--report_gbits"]
        pins = [["taskset", "-c", core] for core in cores] or [[], []]
        server_argv, client_argv = ([*self.uroce, *options, *pin, *argv] for pin in pins)
        server, client = run_pair(hosts, 18515, server_argv, client_argv, env)
        row = re.findall(rf"^ {size} .*", client, re.MULTILINE)[-1]
        return [float(field) for field in row.split()], server + client

    def latency(self, link: str, operation: str, size: int, count: int = 0, flags: Sequence[str] = (),
                cores: Sequence[str] = ()) -> Figures:
        """Unlike the typical latency, the mean shows the exchanges in which a thread slept or lost its core."""
        count = count or latency_iterations(size, link == "shm")
        row = self.perftest(LINKS[link], f"ib_{operation}_lat", size, count, self.local, flags=flags, cores=cores)[0]
        return {"": row[5], ".p99": row[7]}

    def waiting(self, link: str, flags: Sequence[str] = (), cores: Sequence[str] = (), spinners: int = 0) -> Figures:
        loops = [self.host.start(["timeout", str(TIMEOUT), "sh", "-c", "while :; do :; done"]) for _ in range(spinners)]
        try:
            return self.latency(link, "send", 8, 4000, flags, cores)
        finally:
            for loop in loops:
                stop(loop)

    def idle_policy(self, link: str) -> Table:
        return {f"{link}.idle.one_core": partial(self.waiting, link, cores=two_cores()[:1] * 2),
                f"{link}.idle.busy_cores": partial(self.waiting, link, spinners=os.cpu_count() or 1),
                f"{link}.idle.percent_of_core": partial(self.services.idle, LINKS[link]),
                f"{link}.idle.sleeping": partial(self.waiting, link, ["-e"])}

    def bandwidth(self, options: list[str], operation: str, size: int,
                  env: Optional[Mapping[str, str]] = None) -> Figures:
        wire = "--wire" in options
        count = iterations(size, not wire) * (4 if wire and size < KIB else 1)
        row = self.perftest(options, f"ib_{operation}_bw", size, count, self.local, env)[0]
        return {"": row[4] if size == 8 else row[3] / 8}

    def harmed(self, protocol: str, operation: str, loss: float, options: list[str]) -> Figures:
        for host in self.veth:
            host.lose(loss)
        options = ["--netdev", "net0", *PROTOCOLS[protocol], *options]
        row, log = self.perftest(options, f"ib_{operation}_bw", MIB, 300, self.veth)
        figures = {"": row[3] / 8}
        if loss:
            lost = sum(host.bytes_lost() for host in self.veth)
            if not 0.6 < lost / counter(log, "sent_bytes") / (loss / 100) < 1.5:
                raise RuntimeError(f"nftables did not drop {loss}% of single packets")
            figures[".resent_per_lost"] = counter(log, "resent_pkts") * 4 * KIB / lost
        return figures

    def ucx(self, transports: str, test: str, size: int) -> Figures:
        count = (latency_iterations if test == "tag_lat" else iterations)(size, transports != "tcp")
        client = f"ucx_perftest -t {test} -s {size} -n {count} -w {count // 20} -R 99 -f -v".split()
        output = run_pair(self.local, 13337, ["ucx_perftest"], client, {"UCX_TLS": transports})[1]
        row = [float(field) for field in re.findall(r"^\d+,.*", output, re.MULTILINE)[-1].split(",")]
        if test == "tag_lat":
            return {"": row[3], ".p99": row[1]}
        return {"": row[7] / 1e6 if size == 8 else row[5] * MIB / 1e9}

    def libfabric(self, provider: str, size: int) -> Figures:
        argv = ["fi_pingpong", "-p", provider, "-e", "rdm" if provider == "shm" else "msg", "-S", str(size),
                "-I", str(latency_iterations(size, provider == "shm"))]
        return {"": float(run_pair(self.local, 47592, argv, argv)[1].splitlines()[1].split()[6])}

    def crowd(self, options: list[str], senders: int, qps: int, busy: int, size: int, span: int,
              env: Optional[Mapping[str, str]] = None) -> Figures:
        arguments = [str(value) for value in (senders, qps, busy, size, span, 2 if senders > 1 else 0.5)]
        output = self.host.run([*self.uroce, *options, str(self.build / "bench/crowd"), *arguments], env)
        rates = [int(line) / 1e9 for line in output.splitlines() if line.isdigit()]
        figures = {"": sum(rates)}
        if senders > 1:
            figures[".percent_resent"] = 100 * counter(output, "resent_pkts") / counter(output, "sent_pkts")
            figures[".percent_from_mean"] = max(abs(100 * rate * senders / sum(rates) - 100) for rate in rates)
        return figures

    def checked(self, size: int) -> Table:
        operations = ("write", "read", "send") if size >= 64 * KIB else ("write",)
        return {f"check.{operation}_bw.{size}": partial(self.bandwidth, ["--check"], operation, size)
                for operation in operations}

    def wire_variants(self) -> Table:
        table: Table = {}
        for operation in ("write", "read"):
            table[f"plain.{operation}_bw"] = partial(self.bandwidth, ["--wire", *PROTOCOLS["plain"]], operation, MIB)
        for operation in ("write", "read", "send"):
            table[f"small_buffer.{operation}_bw"] = partial(self.bandwidth, ["--wire"], operation, MIB, SMALL_BUFFER)
        table["small_buffer.write_bw.4096"] = partial(self.bandwidth, ["--wire"], "write", 4 * KIB, SMALL_BUFFER)
        table["small_buffer.ud_bw.4096"] = partial(self.services.datagrams, SMALL_BUFFER)
        return table

    def latencies(self, link: str) -> Table:
        peer, transports = PEERS[link]
        probe = PROBES[link][0]
        table: Table = {f"{link}.read_lat.8": partial(self.latency, link, "read", 8),
                        f"probe.{probe}": partial(self.probe, probe),
                        f"{link}.write_lat.8": partial(self.latency, link, "write", 8)}
        for size in LATENCY_SIZES:
            table[f"{link}.send_lat.{size}"] = partial(self.latency, link, "send", size)
            table[f"ucx_{peer}.lat.{size}"] = partial(self.ucx, transports, "tag_lat", size)
            if (link, size) == ("wire", 8):
                table["probe.udp_lat"] = partial(self.probe, "udp_lat")
            table[f"libfabric_{peer}.lat.{size}"] = partial(self.libfabric, peer, size)
        return table

    def bandwidths(self, link: str) -> Table:
        peer, transports = PEERS[link]
        probe = PROBES[link][1]
        table: Table = {}
        for size in (8, *BANDWIDTH_SIZES):
            table[f"ucx_{peer}.bw.{size}"] = partial(self.ucx, transports, "tag_bw", size)
            for operation in ("write", "read", "send") if size >= 64 * KIB else ("write",):
                table[f"{link}.{operation}_bw.{size}"] = partial(self.bandwidth, LINKS[link], operation, size)
            if link == "shm" and size in CHECKED_SIZES:
                table.update(self.checked(size))
        table[f"probe.{probe}"] = partial(self.probe, probe)
        return table

    def many_qps(self, link: str) -> Table:
        crowd, span = partial(self.crowd, LINKS[link], 1), 4096 * 64 * KIB
        return {f"{link}.qps.4096_busy": partial(crowd, 4096, 4096, 64 * KIB, span),
                f"{link}.qps.1_cycling": partial(crowd, 1, 1, 64 * KIB, span),
                f"{link}.qps.10000_idle": partial(crowd, 10001, 1, 64 * KIB, 64 * KIB),
                f"{link}.qps.1_alone": partial(crowd, 1, 1, 64 * KIB, 64 * KIB)}

    def all(self) -> Table:
        """In the order in which a round runs them: each of ours beside its peer."""
        table = self.latencies("shm") | self.idle_policy("shm") | self.services.sleeping("anywhere")
        table["shm.apart.send_lat_e"] = partial(self.waiting, "shm", ["-e"], two_cores())
        table |= self.services.sleeping("apart") | self.services.threading() | self.services.crowded()
        table |= self.bandwidths("shm") | self.many_qps("shm")
        table |= self.latencies("wire") | self.idle_policy("wire")
        table |= self.bandwidths("wire") | self.wire_variants() | self.many_qps("wire")
        for protocol in PROTOCOLS:
            for operation in ("write", "read"):
                for loss in LOSSES:
                    table[f"{protocol}.{operation}.loss_{loss}"] = partial(self.harmed, protocol, operation, loss, [])
                if protocol == "tid":
                    table[f"tid.{operation}.reorder_1"] = partial(self.harmed, protocol, operation, 0,
                                                                  ["--fault", "reorder=1%"])
            table[f"{protocol}.incast"] = partial(self.crowd, ["--wire", *PROTOCOLS[protocol]], 16, 1, 1, MIB, MIB,
                                                  SMALL_BUFFER)
        return table | path_measures(self.build) | startup_measures(self.build)
