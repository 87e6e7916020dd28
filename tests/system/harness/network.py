"""Hosts joined by a veth or a bridge, and a server and client on them."""
import shutil
import tempfile
from pathlib import Path

from .host import Host
from .process import TIMEOUT, words

NETDEV = "net0"
PINGPONG_PORT = 18515  # where perftest, the pingpong examples and our own programs meet


def public_folder(mode):
    """A new folder that `nobody` can reach, which pytest's own are not."""
    folder = Path(tempfile.mkdtemp(prefix="uroce-test-", dir="/tmp"))
    folder.chmod(mode)
    return folder


class Pair:
    """Where a server and its client run, which may be one host, and the IP version that RoCE uses between them."""

    def __init__(self, server, client, ipv6=False):
        self.server, self.client, self.ipv6 = server, client, ipv6
        self.address = self.address_of(server)

    def address_of(self, host):
        return host.ipv6 if self.ipv6 else host.ipv4

    def _command(self, host, command):
        return [host.gid_index(self.address_of(host)) if word == "{gid}" else word for word in words(command)]

    def start(self, command, client_command=None, *, port=PINGPONG_PORT, **start):
        """Starts a server, and once it listens on TCP the client, with the server's IPv4 address as its last
        argument. "{gid}" in a command becomes that host's GID index."""
        server = self.server.serve(self._command(self.server, command), port, **start)
        argv = self._command(self.client, client_command or command)
        return server, self.client.start([*argv, self.server.ipv4], **start)

    def run(self, command, client_command=None, *, timeout=TIMEOUT, **start):
        """The same, and both must succeed. Returns the server and the client."""
        server, client = self.start(command, client_command, **start)
        client.finish(timeout=timeout)
        return server.finish(timeout=timeout), client

    def lose(self, percent, **drop):
        """Drops single packets each way."""
        for host in {self.server, self.client}:
            host.send_single_packets()
            host.drop(percent, **drop)

    def dropped(self):
        """The losses so far in the direction that had fewer."""
        return min(self.server.dropped(), self.client.dropped())


class Network:
    """Makes hosts and ends them. They share one folder, which anyone may write."""

    def __init__(self, stage):
        self.stage = stage
        self.folder = public_folder(0o1777)
        self.hosts = []

    def host(self, options=()):
        self.hosts.append(Host(self.stage, self.folder, options))
        return self.hosts[-1]

    @staticmethod
    def _configure(host, number, mtu):
        host.netdev, host.ipv4, host.ipv6 = NETDEV, f"10.77.0.{number}", f"fd77::{number}"
        host.options += ["--netdev", NETDEV]
        host.admin("ip -batch -", f"""link set {NETDEV} address 02:77:00:00:00:{number:02} mtu {mtu} addrgenmode none
            address add {host.ipv4}/24 dev {NETDEV}
            address add {host.ipv6}/64 dev {NETDEV} nodad
            link set {NETDEV} up
            route add 224.0.0.0/4 dev {NETDEV}\n""")

    @staticmethod
    def _wait_for_carrier(host, netdev=NETDEV):
        # Reading the link makes the kernel handle a pending carrier change, which it may otherwise put off.
        assert "LOWER_UP" in host.admin(f"ip link show {netdev}")

    def veth(self, mtu=1500, ipv6=False):
        """Two hosts on a cable: 10.77.0.1 and fd77::1 serve, and .2 is the client."""
        server, client = self.host(), self.host()
        server.admin(f"ip link add {NETDEV} type veth peer name {NETDEV} netns {client.pid}")
        self._configure(server, 1, mtu)
        self._configure(client, 2, mtu)
        self._wait_for_carrier(server)
        self._wait_for_carrier(client)
        return Pair(server, client, ipv6)

    @staticmethod
    def cable(host, name, addresses, other, other_name, other_addresses):
        """One more cable between two hosts. The addresses are as `ip address add` takes them."""
        host.admin(f"ip link add {name} type veth peer name {other_name} netns {other.pid}")
        ends = ((host, name, addresses), (other, other_name, other_addresses))
        for end, netdev, own in ends:
            adding = "".join(f"address add {each} dev {netdev} {'nodad' if ':' in each else ''}\n" for each in own)
            end.admin("ip -batch -", f"link set {netdev} addrgenmode none\n{adding}link set {netdev} up\n")
        for end, netdev, _ in ends:
            Network._wait_for_carrier(end, netdev)

    def switch(self):
        """A host that holds only the bridge br0."""
        switch = self.host()
        switch.admin("ip link add br0 up type bridge mcast_snooping 0")
        return switch

    def plug(self, switch, number, mtu=1500):
        """A new host 10.77.0.NUMBER, on the switch's port named portNUMBER."""
        host = self.host()
        switch.admin(f"ip link add port{number} mtu {mtu} master br0 up type veth peer name {NETDEV} netns {host.pid}")
        self._configure(host, number, mtu)
        switch.admin(f"ip link show port{number}")
        self._wait_for_carrier(host)
        return host

    def bridge(self, count, mtu=1500):
        """Hosts 10.77.0.1 to 10.77.0.COUNT on one switch."""
        switch = self.switch()
        return [self.plug(switch, number, mtu) for number in range(1, count + 1)]

    def close(self):
        for host in self.hosts:
            host.close()
        shutil.rmtree(self.folder)
