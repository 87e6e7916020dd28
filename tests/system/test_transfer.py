"""Every operation and service with its payload checked: on one host, between two, and with loss."""
import re

import pytest

from harness import Pair

RELIABLE = ["send", "write", "read", "large", "mixed", "events", "threads", "builder", "srq", "xrc", "atomics", "fence",
            "last-byte", "rnr", "window", "atomic-write"]
FAILING = ["access-error", "invalidate"]  # a lost NAK would turn their error into a timeout
UNRELIABLE = ["uc", "ud"]
ALL_MODES = RELIABLE + FAILING + UNRELIABLE
LARGE_SOCKETS = {"UROCE_RCVBUF": str(4 << 20)}  # as far as the machine allows


@pytest.mark.parametrize("mode", ALL_MODES)
def test_on_one_host(local, mode):
    local.run(f"transfer -m {mode} -s {32 << 20}")


def test_wire_sends_udp(network):
    host = network.host("--wire")
    Pair(host, host).run("transfer -m mixed")
    assert host.udp_datagrams() > 100


def test_between_hosts(remote):
    remote.run(f"transfer -g {{gid}} -m {','.join(ALL_MODES)}")
    assert remote.client.udp_datagrams() > 100


def test_with_large_socket_buffers(veth):
    veth.run("transfer", env=LARGE_SOCKETS)


def test_with_two_percent_loss(remote):
    remote.lose(2)
    remote.run(f"transfer -g {{gid}} -n 5 -s {2 << 20} -m {','.join(RELIABLE)}", timeout=120)
    assert remote.dropped() > 200


def test_flush_to_global_visibility(local, newer_rdma_core):
    local.run("flush 0 global", env=newer_rdma_core)


def test_flush_to_persistence_writes_the_file(local, newer_rdma_core):
    if local.server.admin("stat --file-system --format %T .").strip() == "tmpfs":
        pytest.skip("pages of a tmpfs are always dirty")
    server, _ = local.run("flush 0 persistent", env=newer_rdma_core)
    assert re.findall(r"dirty: (\S+) KiB", server.stdout) == ["0", "0"]
