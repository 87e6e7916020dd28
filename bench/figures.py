"""What all measures have in common."""
import re
from typing import Callable

KIB, MIB = 1 << 10, 1 << 20

# A measure gives its own figure under "", and may give others under a suffix.
Figures = dict[str, float]
Table = dict[str, Callable[[], Figures]]


def counter(text: str, name: str) -> int:
    """From the lines that uroce prints at --log info. A process that prints twice gives its total again."""
    lines = dict(re.findall(r"counters of process (\d+):(.*)", text))
    return sum(int(value) for line in lines.values() for value in re.findall(rf" {name}=(\d+)", line))
