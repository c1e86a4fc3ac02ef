"""The cases as asv benchmarks. The contender is a parameter."""

import ctypes
import gc
import math
import re
import time
from pathlib import Path

from .cases import CASES
from .cases.registry import is_installed


def _resident(key):
    return 1024 * int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


class Time:
    params = [f"{name}: {who}" for name, case in CASES.items() for who in ("pilr", *case.peers)]
    param_names = ["contender"]
    timeout, rounds, repeat, min_run_count, sample_time, warmup_time = 1200, 1, (1, 15, 2.0), 1, 0.05, 0

    def setup(self, contender):
        name, who = contender.rsplit(": ", 1)
        if not is_installed(who):
            raise NotImplementedError
        first = not CASES[name].prepare.cache_info().currsize
        self.run = CASES[name].prepare().runs[who]
        if first and CASES[name].is_quick(who):  # loading kernels and modules is no part of the work
            until = time.perf_counter() + 0.2
            while time.perf_counter() < until:
                self.run()

    def time_work(self, contender):
        self.run()


class Quality:
    params = [name for name, case in CASES.items() if case.area not in ("start", "inverse")]
    param_names = ["case"]
    timeout = 1200

    def setup(self, name):
        self.case, self.work = CASES[name], CASES[name].prepare()

    def track_error(self, name):
        """Each case's figure of quality, which for most is the difference from the peers' answers."""
        found = {who: self.work.runs[who]() for who in ("pilr", *self.case.peers) if is_installed(who)}
        figure = self.work.check(found)
        assert not math.isnan(figure), "the check is NaN, which asv would take for a skip"
        return figure

    def track_peak_memory(self, name):
        """Beyond the input and the libraries."""
        if self.case.is_quick("pilr"):
            self.work.runs["pilr"]()
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed would be reused unseen
        Path("/proc/self/clear_refs").write_text("5")  # Linux forgets the peak so far
        before = _resident("VmRSS")
        self.work.runs["pilr"]()
        return _resident("VmHWM") - before

    track_peak_memory.unit = "bytes"
