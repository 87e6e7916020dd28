"""Linux's Soft-RoCE in a virtual machine, as a peer that we did not write. The same machine also runs uroce."""
import os
import shlex
import signal
import subprocess
import tempfile
from pathlib import Path

from .host import NOBODY, loss_rule
from .process import TIMEOUT, Process, words

MTU = 9000
BOOT_TIMEOUT = 180
SCRIPT = Path(__file__).parents[2] / "rxe-vm"


class GuestProcess(Process):
    """A program in the guest. Its output and status come back through a shared folder."""

    def __init__(self, guest, argv, env):
        self.name = f"rxe: {shlex.join(argv)}"
        self._guest = guest
        self._job = Path(tempfile.mkdtemp(dir=guest.folder))
        self._stdout, self._stderr = (open(self._job / name, "ab") for name in ("stdout", "stderr"))
        settings = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in env.items())
        (self._job / "command").write_text(f"{settings}cd {guest.folder}\nexec {shlex.join(argv)}\n")
        (self._job / "status").touch()
        guest.request(f"run {self._job}")

    @property
    def status(self):
        text = (self._job / "status").read_text()
        return int(text) if text else None

    def kill(self, number=signal.SIGKILL):
        if self.status is None:
            self._guest.request(f"kill {self._job} {int(number)}")

    def close(self):
        self.kill()
        self._stdout.close()
        self._stderr.close()


class Guest:
    """Offers a Host's start, run, serve, drop and dropped, so that it can be either end of a Pair."""

    ipv4, ipv6 = "10.77.0.2", "fd77::2"

    def __init__(self, network, series="6.12", boot="boot"):
        self._home = network.folder / "rxe"
        self.folder = self._home / "share"
        self.processes = []
        self.switch = network.switch()
        self.env = {"PATH": self.switch.env["PATH"]}
        self.switch.admin("ip tuntap add tap0 mode tap")
        self.switch.admin(f"ip link set tap0 mtu {MTU} txqueuelen 10000 master br0 up")
        env = self.switch.env | {"HOME": str(Path.home())}
        subprocess.run([SCRIPT, "fetch", series], env=os.environ | env, check=True)
        qemu = self.switch.start([SCRIPT, boot, self._home, "tap0", series], device=False, user=0, env=env)
        console = self._home / "console"
        qemu.wait_until(lambda: console.exists() and b"rxe-vm: ready" in console.read_bytes(), "boot", BOOT_TIMEOUT)

    def request(self, line):
        # Opened for reading too, so that a dead guest cannot block us.
        with open(self._home / "requests.in", "r+b", buffering=0) as requests:
            requests.write(f"{line}\n".encode())

    def start(self, command, *, env=None, **only_for_uroce):
        self.processes.append(GuestProcess(self, words(command), self.env | (env or {})))
        return self.processes[-1]

    def run(self, command, *, status=0, timeout=TIMEOUT, **start):
        return self.start(command, **start).finish(status, timeout)

    def serve(self, command, port, **start):
        server = self.start(command, **start)
        listens = f"grep -q ':{port:04X} [0:]* 0A' /proc/net/tcp /proc/net/tcp6"
        probe = self.start(["sh", "-c", f"until {listens}; do sleep 0.05; done"])
        server.wait_until(lambda: probe.status == 0, f"TCP port {port}")
        return server

    def gid_index(self, address):
        return {self.ipv4: 1, self.ipv6: 2}[address]

    def send_single_packets(self):
        """rxe never batches."""

    def drop(self, percent, match="udp dport 4791"):
        """Drops packets on their way to the guest, as they enter the switch."""
        self.switch.admin("nft -f -", loss_rule("netdev", "ingress device port1", percent, match))

    def dropped(self):
        return self.switch.dropped()

    def end_processes(self):
        for process in self.processes:
            print(process)
            process.close()
        self.processes.clear()

    def reset(self):
        """Undoes what a test did, and unplugs its host."""
        self.end_processes()
        self.switch.admin("nft flush ruleset")
        self.switch.admin("ip link delete port1")


class StockGuest(Guest):
    """Debian's kernel with its default settings, and no RDMA module loaded. Programs run as nobody, as on a Host."""

    def __init__(self, network, series):
        super().__init__(network, series, "boot-stock")
        self.series = series

    def start(self, command, *, options=(), device=True, env=None, user=NOBODY):
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
        launch = ["uroce", "run", *words(options), "--"] if device else []
        return super().start(become + launch + words(command), env=env)

    def admin(self, script):
        """Runs a shell script as root, and returns its output. /dev/modprobe loads modules."""
        return self.run(["sh", "-ec", script], device=False, user=0).stdout
