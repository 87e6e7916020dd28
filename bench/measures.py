"""Everything that is measured. Latencies are in microseconds, bandwidths in GB/s and rates in millions a second."""
import os
import re
from functools import partial
from pathlib import Path
from typing import Callable, Mapping, Optional, Sequence

from lab import TIMEOUT, Host, cable, run_pair, stop
from paths import path_measures
from startup import startup_measures

KIB, MIB = 1 << 10, 1 << 20
LATENCY_SIZES = (8, 512, 4 * KIB, 64 * KIB)
BANDWIDTH_SIZES = (512, 4 * KIB, 64 * KIB, MIB)
CHECKED_SIZES = (8, 64 * KIB)
LOSSES = (0, 0.1, 1, 5)
LINKS: dict[str, list[str]] = {"shm": [], "wire": ["--wire"]}
PROTOCOLS: dict[str, list[str]] = {"plain": ["--extensions", "off"], "tid": []}
PROBES = {"shm": ("cma_lat", "cma_bw"), "wire": ("wakeup_lat", "udp_gso_bw_4k")}
SMALL_BUFFER = {"UROCE_RCVBUF": str(208 * KIB)}

# A measure gives its own figure under "", and may give others under a suffix.
Figures = dict[str, float]


def iterations(size: int, fast: bool) -> int:
    """About a third of a second's worth."""
    return min((3000 if fast else 1000) * MIB // size, 1_500_000 if fast else 100_000)


def counter(text: str, name: str) -> int:
    """From the lines that uroce prints at --log info. A process that prints twice gives its total again."""
    lines = dict(re.findall(r"counters of process (\d+):(.*)", text))
    return sum(int(value) for line in lines.values() for value in re.findall(rf" {name}=(\d+)", line))


class Measures:
    def __init__(self, build: Path) -> None:
        self.build = build
        self.uroce = [str(build / "bin/uroce"), "run", "--log", "info"]
        self.host = Host()
        self.local = self.host, self.host
        self.veth = cable()

    def probe(self, name: str) -> Figures:
        return {"": float(self.host.run([str(self.build / "bench/limits"), name]).split()[1])}

    def perftest(self, options: list[str], tool: str, size: int, count: int, hosts: tuple[Host, Host],
                 env: Optional[Mapping[str, str]] = None, flags: Sequence[str] = ()) -> tuple[list[float], str]:
        argv = [*self.uroce, *options, tool, *flags, "-F", "-s", str(size), "-n", str(count)]
        if tool.endswith("_bw"):
            argv += ["--noPeak", "--report_gbits"]
        server, client = run_pair(hosts, 18515, argv, argv, env)
        row = re.findall(rf"^ {size} .*", client, re.MULTILINE)[-1]
        return [float(field) for field in row.split()], server + client

    def latency(self, link: str, operation: str, size: int) -> Figures:
        count = min(iterations(size, link == "shm") // 10, 100_000)
        return {"": self.perftest(LINKS[link], f"ib_{operation}_lat", size, count, self.local)[0][4]}

    def mean_latency(self, options: list[str], operation: str, flags: Sequence[str] = (), spinners: int = 0) -> Figures:
        """Unlike the typical latency, the mean shows the rounds in which a thread slept or lost its core."""
        loops = [self.host.start(["timeout", str(TIMEOUT), "sh", "-c", "while :; do :; done"]) for _ in range(spinners)]
        try:
            return {"": self.perftest(options, f"ib_{operation}_lat", 8, 4000, self.local, flags=flags)[0][5]}
        finally:
            for loop in loops:
                stop(loop)

    def idle_policy(self, link: str) -> dict[str, Callable[[], Figures]]:
        options = LINKS[link]
        return {f"{link}.idle.polling": partial(self.mean_latency, options, "send"),
                f"{link}.idle.watching": partial(self.mean_latency, options, "write"),
                f"{link}.idle.sleeping": partial(self.mean_latency, options, "send", ["-e"]),
                f"{link}.idle.one_core": partial(self.mean_latency, [*options, "taskset", "1"], "send"),
                f"{link}.idle.busy_cores": partial(self.mean_latency, options, "send", spinners=os.cpu_count() or 1)}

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
        count = iterations(size, transports != "tcp") // (10 if test == "tag_lat" else 1)
        client = ["ucx_perftest", "-t", test, "-s", str(size), "-n", str(count), "-w", str(count // 20), "-f", "-v"]
        output = run_pair(self.local, 13337, ["ucx_perftest"], client, {"UCX_TLS": transports})[1]
        row = [float(field) for field in re.findall(r"^\d+,.*", output, re.MULTILINE)[-1].split(",")]
        return {"": row[1] if test == "tag_lat" else row[7] / 1e6 if size == 8 else row[5] * MIB / 1e9}

    def libfabric(self, provider: str, size: int) -> Figures:
        argv = ["fi_pingpong", "-p", provider, "-e", "rdm" if provider == "shm" else "msg", "-S", str(size),
                "-I", str(min(iterations(size, provider == "shm") // 10, 100_000))]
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

    def checked(self, size: int) -> dict[str, Callable[[], Figures]]:
        operations = ("write", "read", "send") if size >= 64 * KIB else ("write",)
        return {f"check.{operation}_bw.{size}": partial(self.bandwidth, ["--check"], operation, size)
                for operation in operations}

    def wire_variants(self) -> dict[str, Callable[[], Figures]]:
        table: dict[str, Callable[[], Figures]] = {}
        for operation in ("write", "read"):
            table[f"plain.{operation}_bw"] = partial(self.bandwidth, ["--wire", *PROTOCOLS["plain"]], operation, MIB)
        for operation in ("write", "read", "send"):
            table[f"small_buffer.{operation}_bw"] = partial(self.bandwidth, ["--wire"], operation, MIB, SMALL_BUFFER)
        return table

    def all(self) -> dict[str, Callable[[], Figures]]:
        """In the order in which a round runs them: each of ours beside its peer."""
        table: dict[str, Callable[[], Figures]] = {}
        for link, peer, transports in (("shm", "shm", "posix,cma"), ("wire", "tcp", "tcp")):
            if link == "wire":
                table["probe.udp_lat"] = partial(self.probe, "udp_lat")
            for size in LATENCY_SIZES:
                table[f"{link}.send_lat.{size}"] = partial(self.latency, link, "send", size)
                table[f"ucx_{peer}.lat.{size}"] = partial(self.ucx, transports, "tag_lat", size)
                table[f"libfabric_{peer}.lat.{size}"] = partial(self.libfabric, peer, size)
            for operation in ("write", "read"):
                table[f"{link}.{operation}_lat.8"] = partial(self.latency, link, operation, 8)
            table.update(self.idle_policy(link))
            latency_probe, bandwidth_probe = PROBES[link]
            table[f"probe.{latency_probe}"] = partial(self.probe, latency_probe)
            for size in (8, *BANDWIDTH_SIZES):
                for operation in ("write", "read", "send") if size >= 64 * KIB else ("write",):
                    table[f"{link}.{operation}_bw.{size}"] = partial(self.bandwidth, LINKS[link], operation, size)
                if link == "shm" and size in CHECKED_SIZES:
                    table.update(self.checked(size))
                table[f"ucx_{peer}.bw.{size}"] = partial(self.ucx, transports, "tag_bw", size)
            table[f"probe.{bandwidth_probe}"] = partial(self.probe, bandwidth_probe)
            if link == "wire":
                table.update(self.wire_variants())
            span = 4096 * 64 * KIB
            table[f"{link}.qps.4096_busy"] = partial(self.crowd, LINKS[link], 1, 4096, 4096, 64 * KIB, span)
            table[f"{link}.qps.1_cycling"] = partial(self.crowd, LINKS[link], 1, 1, 1, 64 * KIB, span)
            table[f"{link}.qps.10000_idle"] = partial(self.crowd, LINKS[link], 1, 10001, 1, 64 * KIB, 64 * KIB)
            table[f"{link}.qps.1_alone"] = partial(self.crowd, LINKS[link], 1, 1, 1, 64 * KIB, 64 * KIB)
        for protocol in PROTOCOLS:
            for operation in ("write", "read"):
                for loss in LOSSES:
                    table[f"{protocol}.{operation}.loss_{loss}"] = partial(self.harmed, protocol, operation, loss, [])
                table[f"{protocol}.{operation}.reorder_1"] = partial(self.harmed, protocol, operation, 0,
                                                                     ["--fault", "reorder=1%"])
            table[f"{protocol}.incast"] = partial(self.crowd, ["--wire", *PROTOCOLS[protocol]], 16, 1, 1, MIB, MIB,
                                                  SMALL_BUFFER)
        return table | path_measures(self.build) | startup_measures(self.build)
