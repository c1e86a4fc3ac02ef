"""The cases as asv benchmarks. Each is measured once, with its peers in the same process and by turns, so that a slow
spell of the machine falls on them all. The benchmarks then report the parts of that measurement."""

import ctypes
import gc
import json
import math
import re
import statistics
import time
import warnings
from collections import Counter
from pathlib import Path

from .cases import CASES
from .cases.registry import is_installed

#: A contender whose first run takes longer than this is timed on one more, or past that on the first alone.
SLOW = 4.0
VERY_SLOW = 20.0
#: The others run for this long in each of so many rounds.
TURN = 0.25
ROUNDS = 3
#: BLAS's idle threads spin for about this long, against whoever runs next.
SPIN = 0.12
WARNINGS = Path(__file__).parents[1] / ".asv" / "warnings.txt"
#: For work at three sizes or more, its cases from the size 1000 up.
SERIES = {
    work: [name for name, case in CASES.items() if case.work == work and case.size >= 1000]
    for work, count in Counter(case.work for case in CASES.values()).items()
    if count >= 3
}


def _resident(key):
    return 1024 * int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _watched(run):
    """The result, the seconds, and the peak memory beyond the input and the libraries."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # Linux forgets the peak so far
    time.sleep(SPIN)
    before, start = _resident("VmRSS"), time.perf_counter()
    result = run()
    return result, time.perf_counter() - start, _resident("VmHWM") - before


def _turn(run):
    time.sleep(SPIN)
    times = []
    while sum(times) < TURN:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times


def measure(case):
    """The median seconds of each contender, the figure of quality, and pilr's peak memory and warnings."""
    work = case.prepare()
    runs = {who: work.runs[who] for who in ("pilr", *case.peers) if is_installed(who)}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        first = {"pilr": _watched(runs["pilr"])}
    first |= {who: _watched(run) for who, run in runs.items() if who != "pilr"}
    # A first run loads modules and kernels, or in JAX compiles, which is no part of the work.
    quick = {who: run for who, run in runs.items() if first[who][1] < SLOW}
    times = {who: [] for who in runs}
    for who in [who for who in runs if who not in quick]:
        times[who] = _turn(runs[who]) if first[who][1] < VERY_SLOW or who == "JAX" else [first[who][1]]
    for _ in range(ROUNDS):
        for who, run in quick.items():
            times[who] += _turn(run)
    memory = (_watched(runs["pilr"]) if "pilr" in quick else first["pilr"])[2]
    error = float(work.check({who: result for who, (result, *_) in first.items()}))
    return {
        "seconds": {who: statistics.median(each) for who, each in times.items()},
        "memory": memory,
        "error": error,
        "warnings": list(dict.fromkeys(str(one.message) for one in caught)),
    }


class _Measured:
    timeout = 1200

    def setup_cache(self):
        """asv then runs all the benchmarks in one temporary folder, where the measurements are kept."""

    def load(self, name):
        path = Path(f"{list(CASES).index(name)}.json")
        if not path.exists():
            with warnings.catch_warnings(action="ignore"):
                path.write_text(json.dumps(measure(CASES[name])))
        self.found = json.loads(path.read_text())


class Time(_Measured):
    params = [f"{name}: {who}" for name, case in CASES.items() for who in ("pilr", *case.peers)]
    param_names = ["contender"]

    def setup(self, contender):
        name, self.who = contender.rsplit(": ", 1)
        if not is_installed(self.who):
            raise NotImplementedError
        self.load(name)

    def track_seconds(self, contender):
        return self.found["seconds"][self.who]

    track_seconds.unit = "seconds"


class Quality(_Measured):
    params = [name for name, case in CASES.items() if case.area != "start"]
    param_names = ["case"]

    def setup(self, name):
        self.load(name)

    def track_error(self, name):
        """Each case's figure of quality, which for most is the difference from the peers' answers."""
        assert not math.isnan(self.found["error"]), "the check is NaN, which asv would take for a skip"
        return self.found["error"]

    def track_peak_memory(self, name):
        return self.found["memory"]

    track_peak_memory.unit = "bytes"

    def track_warnings(self, name):
        """asv keeps only numbers, so their texts go to a file beside its results."""
        WARNINGS.parent.mkdir(exist_ok=True)
        with WARNINGS.open("a") as file:
            file.writelines(f"{name}: {text}\n" for text in self.found["warnings"])
        return len(self.found["warnings"])

    track_warnings.unit = "warnings"


class Scaling(_Measured):
    params = list(SERIES)
    param_names = ["work"]

    def track_exponent(self, work):
        """The slope of log time on log size."""
        points = []
        for name in SERIES[work]:
            self.load(name)
            points.append((math.log(CASES[name].size), math.log(self.found["seconds"]["pilr"])))
        return statistics.linear_regression(*zip(*points)).slope

    track_exponent.unit = "exponent"
