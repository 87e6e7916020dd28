"""Runs uroce and its peers in turn, and writes medians, ratios and spread. docs/performance.md has the method."""
import argparse
import json
import os
import platform
import re
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from measures import Measures
from plots import Samples, write_plots
from targets import Target, targets


def summarise(values: list[float]) -> dict[str, Any]:
    return {"median": median(values), "min": min(values), "max": max(values), "samples": values}


def judge(target: Target, samples: Samples) -> dict[str, Any]:
    ours = median(samples[target.measure])
    ratio = ours / median(samples[target.peer]) if target.peer else ours
    met = None if target.bound is None else ratio <= target.bound if target.at_most else ratio >= target.bound
    return {**target._asdict(), "ratio": ratio, "met": met}


def report(samples: Samples, ratios: list[dict[str, Any]]) -> None:
    for name, values in samples.items():
        print(f"{name:40} {median(values):9.3f}   {min(values):.3f} to {max(values):.3f}")
    for row in ratios:
        bound = "" if row["bound"] is None else f"{'at most' if row['at_most'] else 'at least'} {row['bound']}"
        name = " / ".join(filter(None, (row["measure"], row["peer"])))
        print(f"{name:56} {row['ratio']:7.3f}   {bound} {'MISSED' if row['met'] is False else ''}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"), help="the build folder")
    parser.add_argument("--rounds", type=int, default=5, help="how often each is measured")
    parser.add_argument("--only",  metavar="REGEX", help="just these measures, and no plots")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if os.geteuid():
        os.execvp("unshare", ["unshare", "--map-root-user", sys.executable, *sys.argv])

    table = Measures(options.build.resolve()).all()
    samples: dict[str, list[float]] = defaultdict(list)
    for number in range(options.rounds):
        print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
        for name, measure in table.items():
            # The paths take minutes, and their own rate sets their figures.
            if re.search(options.only or "", name) and not (number and name.startswith("path.")):
                for suffix, value in measure().items():
                    samples[name + suffix].append(value)

    ratios = [judge(target, samples) for target in targets()
              if target.measure in samples and (not target.peer or target.peer in samples)]
    report(samples, ratios)
    folder = options.build / "bench"
    results = {"kernel": platform.release(), "cores": os.cpu_count(), "ratios": ratios,
               "measures": {name: summarise(values) for name, values in samples.items()}}
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    if not options.only:
        write_plots(samples, folder)
    print(f"Results are in {folder}.")


if __name__ == "__main__":
    main()
