"""The rules of the verbs interface, one case of tests/programs/conformance at a time."""
import re
from pathlib import Path

import pytest

SOURCES = sorted((Path(__file__).parents[1] / "programs/conformance").glob("*.c"))
CASES = [case for source in SOURCES for case in re.findall(r"^CASE\((\w+)\)", source.read_text(), re.MULTILINE)]


@pytest.mark.parametrize("case", CASES)
def test_conformance(linked_host, case):
    linked_host.run(["conformance", case], timeout=300)


@pytest.mark.parametrize("kind", ["explicit", "implicit"])
def test_flush_of_an_on_demand_region(local, newer_rdma_core, kind):
    env = newer_rdma_core | {"ON_DEMAND": kind}
    local.run("flush 0 global", env=env)
    server, _ = local.run("flush 0 persistent", env=env)
    # Pages of a tmpfs are always dirty.
    if local.server.admin("stat --file-system --format %T .").strip() != "tmpfs":
        assert re.findall(r"dirty: (\S+) KiB", server.stdout) == ["0", "0"]
