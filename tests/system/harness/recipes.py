"""The command lines of docs/recipes.md and the README."""
import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}

slow = pytest.mark.skipif(not os.environ.get("UROCE_TEST_SLOW"), reason="it has a make target of its own")


def sections(page):
    """The text under each heading."""
    return dict(re.findall(r"^##? ([^\n]+)\n(.*?)(?=^## |\Z)", (ROOT / page).read_text(), re.M | re.S))


def block(heading, page="docs/recipes.md", language="sh"):
    (found,) = re.findall(rf"```{language}\n(.*?)```", sections(page)[heading], re.S)
    return found


def recipe(heading, page="docs/recipes.md"):
    """Each command under the heading, as arguments for Host.start with device=False."""
    return [["sh", "-c", f"exec env {line}"] for line in block(heading, page).replace("\\\n", "").splitlines()]
