"""Slow and long paths. The figures are parts of a 100 Mbit/s path that a router shapes with a token bucket."""
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Callable

from lab import Host, run_pair

BYTES_PER_SECOND = 100e6 / 8
DELAYS = (1, 20, 100)  # milliseconds, each way
SHAPES = {1: (1 << 20, 16), 128: (64 << 10, 2)}  # by QPs: the size of a request, and how many each has posted
OPERATIONS = ("write", "read")
SECONDS = 30
SIDE_BY_SIDE = 4  # each takes about a third of a core

# argv: the congestion control, then for the sender the receiver's address. The receiver prints its bytes a second.
TCP_STREAM = f"""
import socket, sys, time
stream = socket.socket()
stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, sys.argv[1].encode())
if sys.argv[2:]:
    stream.connect((sys.argv[2], 5001))
    end = time.monotonic() + {SECONDS}
    while time.monotonic() < end:
        stream.sendall(bytes(1 << 16))
else:
    stream.bind(("", 5001))
    stream.listen()
    data, start = stream.accept()[0], time.monotonic()
    print(sum(iter(lambda: len(data.recv(1 << 20)), 0)) / (time.monotonic() - start))
"""


def routed_pair() -> tuple[Host, Host, Host]:
    """Two hosts, and the router between them, whose queue holds 200 ms each way."""
    router, ends = Host(), (Host(), Host())
    router.run("sysctl -qw net.ipv4.ip_forward=1".split())
    for number, host in enumerate(ends):
        host.address = f"10.78.{number}.2"
        router.run(f"ip link add net{number} type veth peer name net0 netns {host.holder.pid}".split())
        router.run(f"ip address add 10.78.{number}.1/24 dev net{number}".split())
        router.run(f"ip link set net{number} up".split())
        router.run(f"tc qdisc add dev net{number} root tbf rate 100mbit burst 16k latency 200ms".split())
        host.run(f"ip address add {host.address}/24 dev net0".split())
        host.run("ip link set net0 up".split())
        host.run(f"ip route add default via 10.78.{number}.1".split())
    return *ends, router


def measure(build: Path, delay: int, operation: str, qps: int, tcp: str) -> dict[str, float]:
    server, client, router = routed_pair()
    size, depth = SHAPES[qps]
    argv = [str(build / "bin/uroce"), "run", "--netdev", "net0", "--fault", f"delay={delay}ms",
            str(build / "bench/stream"), *map(str, (operation, size, depth, qps, SECONDS))]
    tcp_argv = [sys.executable, "-c", TCP_STREAM, tcp]
    try:
        with ThreadPoolExecutor() as pool:
            sink_first = (server, client) if operation == "write" else (client, server)
            beside = pool.submit(run_pair, sink_first, 5001, tcp_argv, tcp_argv) if tcp else None
            figures = {"": float(run_pair((server, client), 18515, argv, argv)[1].split()[0]) / BYTES_PER_SECOND}
            if beside:
                figures[".tcp"] = float(beside.result()[0]) / BYTES_PER_SECOND
            return figures
    finally:
        for host in server, client, router:
            host.close()


def row_names() -> dict[str, tuple[int, str, int]]:
    return {f".{delay}ms.{operation}.{qps}": (delay, operation, qps)
            for delay in DELAYS for operation in OPERATIONS for qps in SHAPES}


def measure_all(build: Path, tcp: str) -> dict[str, float]:
    with ThreadPoolExecutor(SIDE_BY_SIDE) as pool:
        runs = {name: pool.submit(measure, build, *row, tcp) for name, row in row_names().items()}
    return {name + suffix: value for name, run in runs.items() for suffix, value in run.result().items()}


def path_measures(build: Path) -> dict[str, Callable[[], dict[str, float]]]:
    return {"path.alone": partial(measure_all, build, ""), "path.beside_tcp": partial(measure_all, build, "cubic")}
