"""A host is a network namespace, with a /sys to match, that lasts for one test."""
import contextlib
import ctypes
import ipaddress
import json
import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

from .process import TIMEOUT, Process, wait_until, words

NOBODY = 65534
CLONE_NEWNET = 0x40000000
LIBC = ctypes.CDLL(None, use_errno=True)
OWN_NAMESPACE = "/proc/thread-self/ns/net"
TCP_LISTEN = "0A"
STOCK_BUFFER = 212992  # net.core.rmem_max and wmem_max on most machines
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


def has_other_users():
    """False inside an ordinary user's namespace, where that user is the only one."""
    ranges = [line.split() for line in Path("/proc/self/uid_map").read_text().splitlines()]
    return any(int(first) <= NOBODY < int(first) + int(count) for first, _, count in ranges)


def loss_rule(family, hook, percent, match):
    return f"""table {family} loss {{
        chain arrivals {{
            type filter hook {hook} priority 0
            {match} numgen random mod 10000 <= {round(percent * 100) - 1} counter drop
        }}
    }}"""


def _ensure_returnable_namespace():
    """An ordinary user could not come back to the machine's own namespace, so leaves it for a new one first."""
    with open(OWN_NAMESPACE) as original:
        if LIBC.setns(original.fileno(), CLONE_NEWNET):
            LIBC.unshare(CLONE_NEWNET)


def _set_namespace(file):
    if LIBC.setns(file.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns")


class Host:
    """Starts with only lo up. Programs run in `folder`, with the staged build first on their PATH."""

    def __init__(self, stage, folder, options=()):
        self.folder = folder
        self.options = words(options)  # given to every `uroce run`
        self.env = {"PATH": f"{stage}/bin:{stage}/programs:{SYSTEM_PATH}", "HOME": str(folder), "LANG": "C.UTF-8"}
        self.env["UROCE_RCVBUF"] = os.environ.get("UROCE_RCVBUF", str(STOCK_BUFFER))
        self.netdev, self.ipv4, self.ipv6 = "lo", "127.0.0.1", "::1"
        self.processes = []
        # The holder keeps the namespaces alive, and ends by itself if the test runner dies.
        script = "mount -t sysfs sysfs /sys; ip link set lo up && echo ready && exec cat"
        self._holder = subprocess.Popen(["unshare", "--net", "--mount", "sh", "-c", script], env=self.env,
                                        stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"ready\n"
        self.pid = self._holder.pid
        self._namespace = os.readlink(f"/proc/{self.pid}/ns/net")

    def _enter(self, user=0):
        become = [f"--setuid={user}", f"--setgid={user}"] if user and has_other_users() else []
        return ["nsenter", f"--target={self.pid}", "--net", "--mount", f"--wdns={self.folder}", *become]

    def start(self, command, *, options=(), device=True, env=None, user=NOBODY, **popen):
        """Starts `uroce run OPTIONS -- command`, or with device=False the bare command."""
        argv = words(command)
        if device:
            argv = ["uroce", "run", *self.options, *words(options), "--", *argv]
        # The program must not outlive a test runner that is killed.
        launch = [*self._enter(user), "setpriv", "--pdeathsig", "KILL"]
        process = Process(launch + argv, shlex.join(argv), self.folder, env=self.env | (env or {}), **popen)
        self.processes.append(process)
        return process

    def run(self, command, *, status=0, timeout=TIMEOUT, **start):
        return self.start(command, **start).finish(status, timeout)

    def admin(self, command, text=None):
        """Runs a set-up command as root, with `text` as its input, and returns its output."""
        result = subprocess.run(self._enter() + words(command), input=text or "", env=self.env, text=True,
                                capture_output=True, timeout=TIMEOUT)
        assert result.returncode == 0, f"{command}: {result.stderr}"
        return result.stdout

    @contextlib.contextmanager
    def entered(self):
        """Sockets that the test opens inside this block belong to the host, and stay there."""
        _ensure_returnable_namespace()
        with open(OWN_NAMESPACE) as original, open(f"/proc/{self.pid}/ns/net") as namespace:
            _set_namespace(namespace)
            try:
                yield
            finally:
                _set_namespace(original)

    def listens(self, port):
        """Whether a TCP socket listens on the port."""
        lines = [line for name in ("tcp", "tcp6") for line in Path(f"/proc/{self.pid}/net/{name}").open()]
        return any(row[1].endswith(f":{port:04X}") and row[3] == TCP_LISTEN for row in map(str.split, lines))

    def holds_udp_port(self, port):
        return f":{port:04X} " in Path(f"/proc/{self.pid}/net/udp").read_text()

    def listens_for_rdma(self, port):
        """Whether the connection manager has a listener on the port, which it marks with an abstract socket."""
        sockets = Path(f"/proc/{self.pid}/net/unix").read_text(errors="replace")
        return bool(re.search(rf"@uroce/.*/listener\.\d+\.{port}$", sockets, re.MULTILINE))

    def serve(self, command, port, **start):
        """Starts a server and waits until it listens on a TCP port."""
        server = self.start(command, **start)
        server.wait_until(lambda: self.listens(port), f"TCP port {port}")
        return server

    def gid_index(self, address):
        if address == self.ipv4:
            return 0
        listed = re.findall(r"GID\[ *(\d+)\]:\s+([0-9a-f:.]+)", self.run("ibv_devinfo -v").stdout)
        return next(int(index) for index, gid in listed if ipaddress.ip_address(gid) == ipaddress.ip_address(address))

    def udp_statistics(self):
        """The kernel's, for IPv4."""
        lines = Path(f"/proc/{self.pid}/net/snmp").read_text().splitlines()
        names, values = (line.split()[1:] for line in lines if line.startswith("Udp:"))
        return dict(zip(names, map(int, values)))

    def udp_count(self, name):
        """One of the kernel's UDP counters, over both IP versions."""
        ipv6 = dict(line.split() for line in Path(f"/proc/{self.pid}/net/snmp6").open())
        return self.udp_statistics()[name] + int(ipv6[f"Udp6{name}"])

    def udp_datagrams(self):
        """How many datagrams, or batches of them, this host's sockets have sent: proof of the path taken."""
        return self.udp_count("OutDatagrams")

    def send_single_packets(self):
        """Splits GSO batches before the cable. Otherwise nftables and captures see each batch as one packet."""
        self.admin(f"ip link set {self.netdev} gso_max_segs 1")

    def drop(self, percent, match="udp dport 4791"):
        """Drops a random share of the matching packets that arrive. See Pair.lose for loss on a link."""
        self.admin("nft -f -", loss_rule("inet", "input", percent, match))

    def dropped(self):
        """How many packets this host's nftables rules have counted."""
        entries = json.loads(self.admin("nft -j list ruleset"))["nftables"]
        rules = [entry["rule"] for entry in entries if "rule" in entry]
        return sum(step["counter"]["packets"] for rule in rules for step in rule["expr"] if "counter" in step)

    def pids(self):
        """Every live process on the host, the broker included."""
        found = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                if pid not in (self.pid, os.getpid()) and os.readlink(f"/proc/{pid}/ns/net") == self._namespace:
                    found.append(pid)
        return found

    def _kill_all(self):
        pids = self.pids()
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return not pids

    def close(self):
        for process in self.processes[-20:]:
            print(process)  # pytest shows this if the test failed
        wait_until(self._kill_all, "the host's processes to end")
        for process in self.processes:
            process.close()
        self._holder.communicate()
