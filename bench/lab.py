"""Network namespaces of the benchmark's own, and running programs in them."""
import json
import os
import signal
import subprocess
import time
from pathlib import Path
from typing import Mapping, Optional, Sequence

TIMEOUT = 60


class Host:
    """A network namespace, which lasts as long as the process that holds it."""

    def __init__(self) -> None:
        self.holder = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec cat"],
                                       stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.holder.stdout and self.holder.stdout.readline(), "cannot make a network namespace"
        self.address = "127.0.0.1"
        self.run(["ip", "link", "set", "lo", "up"])

    def close(self) -> None:
        self.holder.communicate()

    def start(self, argv: Sequence[str], env: Optional[Mapping[str, str]] = None) -> "subprocess.Popen[str]":
        return subprocess.Popen(["nsenter", f"--net=/proc/{self.holder.pid}/ns/net", *argv], text=True,
                                env={**os.environ, **(env or {})}, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
                                stderr=subprocess.PIPE, start_new_session=True)

    def run(self, argv: Sequence[str], env: Optional[Mapping[str, str]] = None) -> str:
        return finish(self.start(argv, env))

    def listens(self, port: int) -> bool:
        tables = [Path(f"/proc/{self.holder.pid}/net/{name}") for name in ("tcp", "tcp6")]
        rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()]
        return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)

    def lose(self, percent: float) -> None:
        self.run(["nft", "flush ruleset; add table inet loss;"
                  "add chain inet loss input { type filter hook input priority 0; };"
                  f"add rule inet loss input udp dport 4791 numgen random mod 1000 < {round(percent * 10)} "
                  "counter drop" if percent else "flush ruleset"])

    def bytes_lost(self) -> int:
        rules = [item["rule"] for item in json.loads(self.run(["nft", "-j", "list", "ruleset"]))["nftables"]
                 if "rule" in item]
        return sum(part["counter"]["bytes"] for rule in rules for part in rule["expr"] if "counter" in part)


def cable() -> tuple[Host, Host]:
    """Two hosts on a veth that carries single packets, since nftables would drop a whole GSO batch as one."""
    ends = Host(), Host()
    ends[0].run(f"ip link add net0 type veth peer name net0 netns {ends[1].holder.pid}".split())
    for number, host in enumerate(ends, 1):
        host.address = f"10.77.0.{number}"
        host.run(f"ip address add {host.address}/24 dev net0".split())
        host.run("ip link set net0 mtu 9000 gso_max_segs 1 up".split())
    return ends


def stop(process: "subprocess.Popen[str]") -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def finish(process: "subprocess.Popen[str]") -> str:
    try:
        output = "".join(process.communicate(timeout=TIMEOUT))
    finally:
        stop(process)
    if process.returncode:
        raise RuntimeError(f"{process.args!r} ended with status {process.returncode}:\n{output}")
    return output


def run_pair(hosts: tuple[Host, Host], port: int, server_argv: Sequence[str], client_argv: Sequence[str],
             env: Optional[Mapping[str, str]] = None) -> tuple[str, str]:
    """Starts a server, and its client once it listens. Returns what each printed."""
    server = hosts[0].start(server_argv, env)
    try:
        deadline = time.monotonic() + TIMEOUT
        while not hosts[0].listens(port) and server.poll() is None and time.monotonic() < deadline:
            time.sleep(0.005)
        client = hosts[1].run([*client_argv, hosts[0].address], env)
        return finish(server), client
    finally:
        stop(server)
