"""Runs asv on the working tree and prints one table. An argument is a regular expression that picks cases.
A run of them all also draws docs/scaling.png."""

import ast
import json
import math
import subprocess
import sys
from pathlib import Path

from .cases import CASES
from .cases.registry import NEEDS, SPECIALISTS, is_installed
from .scaling import draw
from .suite import WARNINGS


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
    WARNINGS.unlink(missing_ok=True)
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
            *beside(specialist, ours),
            whole(max(memory[name], 0) // 1e6) if name in memory else "",
            f"{share:.0%}" if share else "",
            verdict,
            f"{results.get('track_warnings', {}).get(name) or ''}",
        ]


def missed_aims(times):
    """Each aim is the least ratio to the fastest general peer that we want."""
    for name, case in CASES.items():
        peers = [times[key] for who in case.peers if who not in SPECIALISTS and (key := f"{name}: {who}") in times]
        if case.target and peers and (ratio := min(peers) / times[f"{name}: pilr"]) < case.target:
            yield f"{name}: {whole(ratio)} of {case.target:g}"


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
    header = ["work", "size", "pilr", "peer", "ratio", "specialist", "ratio", "peak MB", "of limit", "check", "warns"]
    table = list(rows(results, limits["dgemm"], limits["copy"]))
    for row in [header, ["---"] * len(header), *table]:
        print("| " + " | ".join(row) + " |")
    dgemm, copy, fresh = (limits[name] / 1e9 for name in ("dgemm", "copy", "fresh copy"))
    print(f"\nLimits: dgemm {dgemm:.0f} Gflop/s, copy {copy:.0f} GB/s, copy into fresh memory {fresh:.0f} GB/s.")
    if exponents := results.get("track_exponent"):
        print("Scaling exponents: " + "; ".join(f"{work} {slope:.2f}" for work, slope in exponents.items()) + ".")
    if WARNINGS.exists():
        print("\nWarnings:", *WARNINGS.read_text().splitlines(), sep="\n- ")
    if missed := list(missed_aims(times)):
        print("\nMissed aims:", *missed, sep="\n- ")
    if skipped := [peer for peer in NEEDS if not is_installed(peer)]:
        print(f"Skipped peers: {', '.join(skipped)}.")
    return not any("WRONG" in row[-2] for row in table)


if __name__ == "__main__":
    main()
