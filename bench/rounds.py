"""Samples, and ratios of like with like.

A virtual machine's cores may share a cache at one moment and not at the next, which moves a latency threefold. So the
time that a cache line takes between them is probed around every sample.
"""
from collections import Counter
from statistics import median
from typing import Any, Mapping, NamedTuple, Sequence

from targets import Target

SHARED_CACHE_LIMIT = 0.1  # microseconds of `shm_lat`, which is about 0.05 through a shared L3 cache
STATES = ("shared", "separate", "changing")  # in the order in which a ratio prefers them


class Sample(NamedTuple):
    value: float
    probes: tuple[float, float]  # `shm_lat` just before and just after


def cache_state(probes: Sequence[float]) -> str:
    if max(probes) < SHARED_CACHE_LIMIT:
        return "shared"
    return "separate" if min(probes) >= SHARED_CACHE_LIMIT else "changing"


def summarise(values: Sequence[float]) -> dict[str, Any]:
    return {"median": median(values), "min": min(values), "max": max(values), "samples": list(values)}


def describe_round(probes: Sequence[float]) -> dict[str, Any]:
    """A round is in the state that most of its probes found."""
    counts = Counter(cache_state([probe]) for probe in probes)
    return {"state": counts.most_common(1)[0][0], "probes": dict(counts), "shm_lat": median(probes)}


def judge(target: Target, samples: Mapping[str, Sequence[Sample]]) -> dict[str, Any]:
    """Divides each sample by its peer's of the same round, and takes the median over the rounds of one state."""
    ours = samples[target.measure]
    theirs = samples[target.peer] if target.peer else [Sample(1, sample.probes) for sample in ours]
    states = [cache_state(one.probes + other.probes) for one, other in zip(ours, theirs)]
    state = "any" if target.every_round or not target.peer else min(states, key=STATES.index)
    rounds = [number for number, found in enumerate(states) if state in ("any", found)]
    ratios = [ours[number].value / theirs[number].value for number in rounds]
    worst = max(ratios) if target.at_most else min(ratios)
    ratio = worst if target.every_round else median(ratios)
    met = None if target.bound is None else ratio <= target.bound if target.at_most else ratio >= target.bound
    return {**target._asdict(), "ratio": ratio, "met": met, "state": state, "states": states,
            "rounds": [number + 1 for number in rounds],
            "ours": summarise([ours[number].value for number in rounds]),
            "theirs": summarise([theirs[number].value for number in rounds]) if target.peer else None}
