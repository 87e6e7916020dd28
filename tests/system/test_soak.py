"""A few seconds of tests/programs/soak.c. `make soak` runs it for longer."""
import os

import pytest

SECONDS = float(os.environ.get("SOAK_SECONDS", 2))
OPTIONS = {"faults": "--fault drop=0.5%,dup=0.5%,reorder=0.5%", "slow": "--fault rate=200Mbit,delay=6ms", "clean": ""}
# Only a build with ThreadSanitizer reads this. There the library's own races are wanted.
TSAN = {"TSAN_OPTIONS": "suppressions='' halt_on_error=1"}


@pytest.mark.parametrize("kind", OPTIONS)
def test_soak(linked_host, kind):
    path = ["delayed"] if OPTIONS[kind] else []
    soak = linked_host.run(["soak", SECONDS, *path], options=OPTIONS[kind], env=TSAN, timeout=SECONDS + 120)
    assert "ThreadSanitizer" not in soak.stderr
