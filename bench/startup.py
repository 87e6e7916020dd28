"""How long `uroce lab` takes, in seconds."""
import subprocess
import time
from functools import partial
from pathlib import Path
from typing import Callable

SIZES = (4, 64)


def seconds(build: Path, hosts: int, script: str) -> dict[str, float]:
    start = time.monotonic()
    subprocess.run([build / "bin/uroce", "lab", "--hosts", str(hosts), "sh", "-ec", script], check=True,
                   stdin=subprocess.DEVNULL)
    return {"": time.monotonic() - start}


def startup_measures(build: Path) -> dict[str, Callable[[], dict[str, float]]]:
    """A host is finished by its first command, so the second row runs one on each in turn. Both include the end."""
    table: dict[str, Callable[[], dict[str, float]]] = {}
    for hosts in SIZES:
        table[f"lab.start.{hosts}"] = partial(seconds, build, hosts, "true")
        table[f"lab.every_host.{hosts}"] = partial(seconds, build, hosts,
                                                   f"for n in $(seq {hosts}); do uroce on host$n true; done")
    return table
