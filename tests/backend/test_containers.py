"""Limits from control groups, on made-up trees laid out as the kernel's are."""

import math
import os
from types import SimpleNamespace

import psutil
import pytest

import pilr
from pilr import _cgroups, _checks

GB = 10**9
NO_LIMIT = 9223372036854771712
V2 = "30 23 0:26 / {}/all rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = """35 25 0:30 {root} {{0}}/cpuset rw - cgroup cgroup rw,cpuset
36 25 0:31 {root} {{0}}/cpu,cpuacct rw shared:9 master:2 - cgroup cgroup rw,cpu,cpuacct
37 25 0:32 {root} {{0}}/memory rw - cgroup cgroup rw,memory
38 25 0:33 / {{0}}/all rw - cgroup2 cgroup2 rw"""
IN_V1 = "5:cpuset:{0}\n4:memory:{0}\n3:cpu,cpuacct:{0}\n1:name=systemd:/other\n0::/"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """64 CPUs and 500 GB, with the process in the given groups."""

    def build(groups, mounts, files):
        top = tmp_path / "control groups"
        mountinfo = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + mounts.format(str(top).replace(" ", r"\040"))
        for name, text in (files | {"../cgroup": groups, "../mountinfo": mountinfo}).items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(f"{text}\n")
        pilr.set_threads(None)

    monkeypatch.setattr(_cgroups, "PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GB))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    yield build
    pilr.set_threads(None)


def quota(group, microseconds):
    return {f"cpu,cpuacct/{group}/cpu.cfs_quota_us": microseconds, f"cpu,cpuacct/{group}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("groups", "mounts", "files", "threads"),
    [
        ("0::/", V2, {"all/cpu.max": "250000 100000"}, 3),
        ("0::/", V2, {"all/cpu.max": "5000 100000"}, 1),
        ("0::/", V2, {"all/cpu.max": "max 100000"}, 64),
        ("0::/", V2, {"all/cpu.max": "9000000 100000"}, 64),
        ("0::/a/b:c", V2, {"all/a/cpu.max": "200000 50000", "all/a/b:c/cpu.max": "800000 100000"}, 4),
        ("0::/a/b", V2, {"all/a/cpu.max": "max 100000", "all/a/sibling/cpu.max": "100000 100000"}, 64),
        ("0::/../outside", V2, {"all/cpu.max": "100000 100000"}, 64),
        (IN_V1.format("/job/step"), V1.format(root="/"), quota("job", 600000) | quota("job/step", -1), 6),
        (IN_V1.format("/docker/f00"), V1.format(root="/docker/f00"), quota("", 200000), 2),
        (IN_V1.format("/docker/f001"), V1.format(root="/docker/f00"), quota("", 200000), 64),
        ("nonsense", "nonsense", {}, 64),
        ("0::/", V2, {"all/cpu.max": "100000 0"}, 64),
    ],
)
def test_the_default_threads_keep_to_the_quota(server, groups, mounts, files, threads):
    server(groups, mounts, files)
    assert pilr.get_threads() == threads and type(pilr.get_threads()) is int


def test_other_settings_go_with_the_quota(server, monkeypatch):
    server("0::/", V2, {"all/cpu.max": "400000 100000"})
    for setting, threads in (("2", 2), ("16", 4)):
        monkeypatch.setenv("OMP_NUM_THREADS", setting)
        assert pilr.get_threads() == threads
    pilr.set_threads(9)
    assert pilr.get_threads() == 9


def version2(group, limit, used, cached=0):
    stat = f"anon 1\nfile {9 * GB}\nactive_file {cached // 4}\ninactive_file {3 * cached // 4}"
    return {f"all/{group}/memory.{name}": text for name, text in {"max": limit, "current": used, "stat": stat}.items()}


def version1(group, limit, used, cached=0, above=NO_LIMIT):
    stat = f"inactive_file 7\nhierarchical_memory_limit {min(limit, above)}\ntotal_inactive_file {cached}"
    files = {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": stat}
    return {f"memory/{group}/memory.{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("groups", "mounts", "files", "free"),
    [
        ("0::/", V2, version2("", 8 * GB, 7 * GB, cached=4 * GB), 5),
        ("0::/", V2, version2("", "max", 7 * GB), 500),
        ("0::/", V2, version2("", "max", 2 * GB) | {"all/memory.high": 6 * GB}, 4),
        ("0::/", V2, version2("", 8 * GB, 2 * GB) | {"all/memory.high": "max"}, 6),
        ("0::/", V2, version2("", 8 * GB, 7 * GB) | {"all/memory.stat": f"slab_reclaimable {3 * GB}"}, 4),
        ("0::/", V2, version2("", 8 * GB, 9 * GB), 0),
        ("0::/pod/app", V2, version2("pod", 16 * GB, 14 * GB) | version2("pod/app", 8 * GB, GB), 2),
        ("0::/pod/app", V2, version2("pod", 16 * GB, 2 * GB) | version2("pod/app", 8 * GB, GB), 7),
        (IN_V1.format("/a"), V1.format(root="/"), version1("a", NO_LIMIT, GB), 500),
        (
            IN_V1.format("/job/step"),
            V1.format(root="/"),
            version1("job", 8 * GB, 6 * GB, cached=GB) | version1("job/step", NO_LIMIT, GB, above=8 * GB),
            3,
        ),
        (IN_V1.format("/pod/app"), V1.format(root="/pod/app"), version1("", NO_LIMIT, GB, above=5 * GB), 4),
    ],
)
def test_free_memory_is_what_the_tightest_group_has_left(server, groups, mounts, files, free):
    server(groups, mounts, files)
    assert _checks.free_memory() == free * GB


def test_a_group_that_hides_its_use_is_charged_with_this_process(server):
    server("0::/", V2, {"all/memory.max": 8 * GB})
    assert _cgroups.memory_left(resident=GB) == 7 * GB


def test_a_system_without_groups_has_no_limits(server):
    pilr.set_threads(None)
    assert _cgroups.cpu_quota() == _cgroups.memory_left(GB) == math.inf


def test_work_beyond_an_ancestor_s_limit_is_refused(server):
    server("0::/pod/app", V2, version2("pod", 2 * GB, GB) | version2("pod/app", "max", GB))
    with pytest.raises(MemoryError, match="and 1 GB is free"):
        pilr.Variety(pilr.Equation("u_xx"), pilr.Chebyshev("x", (0, 1), 12000)).matrix()
