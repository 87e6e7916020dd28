"""Runs uroce and its peers in turn, and writes medians, ratios and spread. docs/performance.md has the method."""
import argparse
import json
import os
import platform
import re
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from figures import Table
from measures import FIRST_ROUND_ONLY, Measures
from plots import Samples, write_plots
from rounds import Sample, describe_round, judge, summarise
from targets import NO_LOSS, targets


def with_earlier_build(table: Table, earlier: Table) -> Table:
    """Puts the earlier build's measure right after each of ours that must not get worse."""
    peers = {target.measure: target.peer for target in NO_LOSS}
    joined: Table = {}
    for name, measure in table.items():
        joined[name] = measure
        if peer := peers.get(name):
            joined[peer] = earlier[name]
    return joined


def run_round(measures: Measures, table: Table, samples: dict[str, list[Sample]]) -> dict[str, Any]:
    start = time.monotonic()
    probes = [measures.probe("shm_lat")[""]]
    for name, measure in table.items():
        figures = measure()
        probes.append(measures.probe("shm_lat")[""])
        for suffix, value in figures.items():
            samples[name + suffix].append(Sample(value, (probes[-2], probes[-1])))
    return describe_round(probes) | {"seconds": time.monotonic() - start}


def report(values: Samples, ratios: list[dict[str, Any]], rounds: list[dict[str, Any]]) -> None:
    for name, series in values.items():
        print(f"{name:40} {median(series):9.3f}   {min(series):.3f} to {max(series):.3f}")
    for row in ratios:
        name = " / ".join(filter(None, (row["measure"], row["peer"])))
        bound = "" if row["bound"] is None else f"{'at most' if row['at_most'] else 'at least'} {row['bound']:.4g}"
        source = f"{'worst' if row['every_round'] else 'median'} of rounds {','.join(map(str, row['rounds']))}"
        print(f"{name:56} {row['ratio']:8.3f}  {bound:15} {'MISSED' if row['met'] is False else '':6}  "
              f"{source}, {row['state']} cache")
    for number, found in enumerate(rounds, 1):
        shared, probes = found["probes"].get("shared", 0), sum(found["probes"].values())
        print(f"Round {number}: {found['seconds']:.0f} s, shm_lat {found['shm_lat']:.3f} us, "
              f"a shared cache in {shared} of {probes} probes.")
    states = Counter(found["state"] for found in rounds)
    print(f"Rounds with a shared cache: {states['shared']}. With separate caches: {states['separate']}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"), help="the build folder")
    parser.add_argument("--rounds", type=int, default=5, help="how often each is measured")
    parser.add_argument("--only", metavar="REGEX", help="just these measures, and no plots")
    parser.add_argument("--before", type=Path, metavar="BUILD", help="an earlier build, to compare some measures with")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.before and not (options.before / "bin/uroce").exists():
        parser.error(f"{options.before} has no bin/uroce")
    if os.geteuid():
        os.execvp("unshare", ["unshare", "--map-root-user", sys.executable, *sys.argv])

    build = options.build.resolve()
    measures = Measures(build, build)
    table = measures.all()
    if options.before:
        table = with_earlier_build(table, Measures(build, options.before.resolve()).all())
    table = {name: measure for name, measure in table.items() if re.search(options.only or "", name)}
    if not table:
        parser.error(f"no measure's name matches {options.only}")

    samples: dict[str, list[Sample]] = defaultdict(list)
    rounds = []
    for number in range(options.rounds):
        print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
        rounds.append(run_round(measures, table, samples))
        table = {name: measure for name, measure in table.items() if not name.startswith(FIRST_ROUND_ONLY)}

    values = {name: [sample.value for sample in series] for name, series in samples.items()}
    ratios = [judge(target, samples) for target in targets()
              if target.measure in samples and (not target.peer or target.peer in samples)]
    report(values, ratios, rounds)
    folder = options.build / "bench"
    results = {"kernel": platform.release(), "cores": os.cpu_count(), "rounds": rounds, "ratios": ratios,
               "measures": {name: summarise(values[name]) | {"shm_lat": [sample.probes for sample in series]}
                            for name, series in samples.items()}}
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    if not options.only:
        write_plots(values, folder)
    print(f"Results are in {folder}.")


if __name__ == "__main__":
    main()
