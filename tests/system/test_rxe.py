"""Against Linux's Soft-RoCE. The transfer program plays both parts of each mode, so one run covers both directions."""
import pytest

from harness import Pair

QUICK = "-g {gid} -n 3 -s 1000000"


@pytest.fixture
def pair(rxe):
    return Pair(rxe.peer, rxe)


@pytest.mark.parametrize("modes", [
    "send", "write", "read", "large", "mixed,events,threads,srq", "atomics,fence,last-byte", "rnr", "access-error",
    "uc", "ud", "window,invalidate", "atomic-write"])
def test_transfer(pair, modes):
    pair.run(f"transfer {QUICK} -m {modes}")


def test_transfer_over_ipv6(rxe):
    Pair(rxe.peer, rxe, ipv6=True).run(f"transfer {QUICK} -m large,mixed,atomics,uc,ud")


@pytest.mark.parametrize("modes", ["send", "write", "large,mixed,atomics,fence,rnr"])
def test_transfer_with_loss(pair, modes):
    pair.lose(2)
    pair.client.env["QP_TIMEOUT"] = "16"  # rxe mends many losses only by timing out
    pair.run(f"transfer {QUICK} -m {modes}", timeout=120)
    assert pair.dropped() > 5


def test_flush(with_rxe, newer_rdma_core):
    with_rxe.run("flush {gid} global", env=newer_rdma_core)


def test_pingpong(with_rxe):
    for process in with_rxe.run("ibv_rc_pingpong -g {gid} -c -n 100 -r 50"):
        assert "100 iters" in process.stdout and "invalid data" not in process.stdout


def test_perftest(pair):
    _, client = pair.run("ib_read_bw -x {gid} -n 50 -o 16 -F")
    assert " 65536 " in client.stdout
