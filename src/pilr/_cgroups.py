"""The limits that a container, a batch system or systemd puts on this process, through Linux's control groups.

A limit may be on the process's group or on any ancestor, in version 1 or 2. joblib's `cpu_count` reads only the top of
the tree, and psutil reads none of it.
"""

import functools
import math
import os
import re
from pathlib import Path, PurePosixPath

PROCESS = Path("/proc/self")
#: Version 1 writes "no limit" as the last page below 2^63 bytes.
UNLIMITED = 2**62
#: For versions 2 and 1: the files of the limits, that of the use, and the counts of what the kernel can drop. Past
#: memory.high a process is throttled almost to a halt.
_MEMORY = (
    (("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
    (("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _numbers(*paths: Path) -> list[int]:
    """Without "max" and -1, which both mean no limit."""
    return [int(word) for path in paths for word in _text(path).split() if word.isdecimal()]


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _groups(controller: str) -> list[Path]:
    """The folders of the process's group and of the ancestors that it can see."""
    own = {}
    for names, path in re.findall(r"^\d+:([^:]*):(.*)$", _text(PROCESS / "cgroup"), re.M):
        if not names or controller in names.split(","):
            own["cgroup" if names else "cgroup2"] = PurePosixPath(path)
    mounts = re.findall(r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$", _text(PROCESS / "mountinfo"), re.M)
    folders = []
    for root, point, kind, options in mounts:
        controls = kind == "cgroup2" or controller in options.split(",")
        # A container may have only its own part of the tree mounted.
        if controls and kind in own and own[kind].is_relative_to(_unescaped(root)):
            below = own[kind].relative_to(_unescaped(root))
            if ".." not in below.parts:
                folders += [Path(_unescaped(point), group) for group in (below, *below.parents)]
    return folders


@functools.cache
def cpu_quota() -> float:
    """The CPUs' worth of time that the process may use, rounded up; infinite without a quota."""
    least = math.inf
    for group in _groups("cpu"):
        match _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period] if quota and period:
                least = min(least, math.ceil(quota / period))
    return least


def memory_left(resident: int) -> float:
    """Bytes until the first limit is reached; infinite without one.

    All the processes of a group count against it, but not cached files and their entries, which the kernel drops before
    it kills. Where a group's use is not shown, the `resident` bytes of this process stand for it.
    """
    least = math.inf
    for group in _groups("memory"):
        counts = {name: int(n) for name, n in re.findall(r"^(\w+) (\d+)$", _text(group / "memory.stat"), re.M)}
        for limit_files, use_file, droppable in _MEMORY:
            if not (limits := _numbers(*(group / name for name in limit_files))):
                continue
            # Version 1 also tells the limit of ancestors that are not mounted.
            limit = min(*limits, counts.get("hierarchical_memory_limit", UNLIMITED))
            cached = sum(counts.get(name, 0) for name in droppable)
            used = [max(use - cached, 0) for use in _numbers(group / use_file)] or [resident]
            if limit < UNLIMITED:
                least = min(least, limit - used[0])
    return least
