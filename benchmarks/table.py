"""Runs asv on the working tree and prints one table. An argument is a regular expression that picks cases.
A run of them all also draws docs/scaling.png."""

import ast
import json
import math
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from .cases import CASES
from .cases.registry import NEEDS, SPECIALISTS, is_installed
from .scaling import draw


def measure(pattern):
    """asv's results, by benchmark and parameter, and what crashed."""
    asv, commit = (
        [sys.executable, "-m", "asv"],
        subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip(),
    )
    subprocess.run([*asv, "machine", "--yes"], check=True, stdout=subprocess.DEVNULL)
    picked = [f"--bench={each}" for each in (pattern, r"track_seconds\('(copy|fresh copy|dgemm),")] if pattern else []
    for stale in Path(".asv/results").glob(f"*/{commit[:8]}-*.json"):  # asv would merge them with the new results
        stale.unlink()
    status = subprocess.run(
        [*asv, "run", "--python=same", "--launch-method=forkserver", "--set-commit-hash", commit, *picked],
        stdout=sys.stderr,
    ).returncode
    if not (paths := list(Path(".asv/results").glob(f"*/{commit[:8]}-*.json"))):
        sys.exit(f"asv wrote no results, and exited with {status}")
    results, crashed = read(json.loads(paths[0].read_text())["results"])
    return results, crashed or [f"asv, which exited with {status}"] * (status != 0)


def read(stored):
    """asv stores NaN for what it skipped or was not asked for, and None for a crash or a time-out."""
    results, crashed = {}, []
    for benchmark, (values, (keys,), *_) in stored.items():
        kind = benchmark.rpartition(".")[2]
        found = dict(zip(map(ast.literal_eval, keys), values or [None] * len(keys)))
        results[kind] = {key: value for key, value in found.items() if value is not None and not math.isnan(value)}
        crashed += [f"{kind}({key!r})" for key, value in found.items() if value is None]
    return results, crashed


def seconds(value):
    return f"{value:.3g} s" if value >= 0.9995 else f"{1e3 * value:.3g} ms"


def whole(value):
    return f"{value:.0f}" if value >= 10 else f"{value:.2g}"


def beside(peer, ours):
    return [f"{seconds(peer[0])}, {peer[1]}", whole(peer[0] / ours)] if peer else ["", ""]


def rows(results, flop_rate, bandwidth):
    times, errors, memory = (results.get(key, {}) for key in ("track_seconds", "track_error", "track_peak_memory"))
    for name, case in CASES.items():
        if case.area == "limits" or (ours := times.get(f"{name}: pilr")) is None:
            continue
        peers = sorted((times[f"{name}: {who}"], who) for who in case.peers if f"{name}: {who}" in times)
        peer, specialist = (next((p for p in peers if (p[1] in SPECIALISTS) == kind), None) for kind in (False, True))
        share = (case.flops / flop_rate + case.traffic / bandwidth) / ours
        verdict = "" if name not in errors else f"{errors[name]:.1g}" + " WRONG" * (not errors[name] <= case.bound)
        yield [
            case.work,
            f"{case.size:,.0f}",
            seconds(ours),
            *beside(peer, ours),
            f"{case.target:g}" + " missed" * (peer[0] / ours < case.target) if peer and case.target else "",
            *beside(specialist, ours),
            whole(max(memory[name], 0) // 1e6) if name in memory else "",
            f"{share:.0%}" if share else "",
            verdict,
        ]


def exponents(times):
    """The slope of log time on log size, from 1000 up where that leaves two sizes, for work at three or more."""
    series = defaultdict(list)
    for name, case in CASES.items():
        series[case.work] += [(case.size, times[f"{name}: pilr"])] if f"{name}: pilr" in times else []
    return {
        work: np.polyfit(*np.log([p for p in pairs if p[0] >= 1000]).T, 1)[0]
        for work, pairs in series.items()
        if len(pairs) >= 3
    }


def main():
    results, crashed = measure(sys.argv[1] if len(sys.argv) > 1 else None)
    try:
        is_right = show(results)
        if len(sys.argv) == 1:
            draw(results["track_seconds"], Path(__file__).parents[1] / "docs" / "scaling.png")
    finally:  # a crash may leave too little for a table
        for name in crashed:
            print(f"CRASHED: {name}", file=sys.stderr)
    sys.exit(bool(crashed) or not is_right)


def show(results):
    """Prints the table, and returns whether every check holds."""
    times = results["track_seconds"]
    limits = {
        case.work: (case.flops + case.traffic) / times[f"{name}: pilr"]
        for name, case in CASES.items()
        if case.area == "limits"
    }
    header = ["work", "size", "pilr", "peer", "ratio", "aim", "specialist", "ratio", "peak MB", "of limit", "check"]
    table = list(rows(results, limits["dgemm"], limits["copy"]))
    for row in [header, ["---"] * len(header), *table]:
        print("| " + " | ".join(row) + " |")
    dgemm, copy, fresh = (limits[name] / 1e9 for name in ("dgemm", "copy", "fresh copy"))
    print(f"\nLimits: dgemm {dgemm:.0f} Gflop/s, copy {copy:.0f} GB/s, copy into fresh memory {fresh:.0f} GB/s.")
    print("Scaling exponents: " + "; ".join(f"{work} {slope:.2f}" for work, slope in exponents(times).items()) + ".")
    if skipped := [peer for peer in NEEDS if not is_installed(peer)]:
        print(f"Skipped peers: {', '.join(skipped)}.")
    return not any("WRONG" in row[-1] for row in table)


if __name__ == "__main__":
    main()
