"""How the benchmark makes a ratio from its samples. Nothing is timed."""
import importlib
from pathlib import Path

import pytest

SHARED, SEPARATE, CHANGING = (0.05, 0.05), (0.3, 0.3), (0.05, 0.3)


@pytest.fixture
def judge(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    rounds = importlib.import_module("rounds")

    def judge(ours, theirs, **options):
        samples = {"ours": [rounds.Sample(*each) for each in ours], "peer": [rounds.Sample(*each) for each in theirs]}
        row = rounds.judge(rounds.Target("ours", "peer", 2, **options), samples)
        return row["ratio"], row["met"], row["state"], row["rounds"]
    return judge


def test_a_sample_is_divided_by_the_one_beside_it(judge):
    ours, theirs = [(3, SHARED), (6, SHARED), (8, SHARED)], [(1, SHARED), (6, SHARED), (2, SHARED)]
    assert judge(ours, theirs) == (3, True, "shared", [1, 2, 3])


def test_rounds_with_a_shared_cache_come_first(judge):
    ours, theirs = [(1, SEPARATE), (3, SHARED), (1, SEPARATE)], [(1, SEPARATE), (1, SHARED), (1, SEPARATE)]
    assert judge(ours, theirs, at_most=True) == (3, False, "shared", [2])


def test_samples_from_different_states_are_the_last_resort(judge):
    ours, theirs = [(1, SHARED), (1, CHANGING), (6, SEPARATE)], [(4, SEPARATE), (4, SEPARATE), (4, SEPARATE)]
    assert judge(ours, theirs) == (1.5, False, "separate", [3])
    assert judge(ours[:2], theirs[:2]) == (0.25, False, "changing", [1, 2])


def test_a_goal_for_every_round_takes_the_worst_in_any_state(judge):
    ours, theirs = [(1, SHARED), (9, CHANGING), (3, SHARED)], [(1, SHARED)] * 3
    assert judge(ours, theirs, at_most=True, every_round=True) == (9, False, "any", [1, 2, 3])
    assert judge(ours, theirs, every_round=True) == (1, False, "any", [1, 2, 3])
