import os
from pathlib import Path

import pytest

from mltop.collectors import cgroup_limits
from mltop.collectors.cgroup_limits import CgroupLimits
from tests.pretenders import Pretenders
from tests.running import process, snapshot

GIB = 2**30
V1_UNLIMITED = 9223372036854771712


class Tree:
    """A cgroup file system of either version, below a folder that stands for /sys."""

    def __init__(self, sysfs, version):
        self._root, self._v2 = sysfs / "fs/cgroup", version == 2
        self.limits = CgroupLimits(sysfs)

    def cpu(self, path, cores=None, periods=0, throttled=0):
        quota = cores and int(cores * 50_000)
        v2, v1 = {"cpu.max": f"{quota or 'max'} 50000"}, {"cpu.cfs_quota_us": quota or -1, "cpu.cfs_period_us": 50_000}
        stat = {"cpu.stat": f"nr_periods {periods}\nnr_throttled {throttled}"}
        self.write("cpu", path, stat | (v2 if self._v2 else v1))

    def memory(self, path, limit=None, used=0, cached=0):
        """Half of what is not `cached` is in /dev/shm."""
        shared = (used - cached) // 2
        if self._v2:
            stat = f"file {cached + shared}\nshmem {shared}\ninactive_file {cached // 2}\nactive_file {cached // 2}"
            files = {"memory.max": limit or "max", "memory.current": used}
        else:
            stat = f"inactive_file 0\nactive_file 0\ntotal_cache {cached + shared}\n"
            stat += f"total_inactive_file {cached // 2}\ntotal_active_file {cached // 2}"
            files = {"memory.limit_in_bytes": limit or V1_UNLIMITED, "memory.usage_in_bytes": used}
        self.write("memory", path, files | {"memory.stat": stat})

    def write(self, controller, path, files):
        folder = self._root / ("" if self._v2 else controller) / path.lstrip("/")
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(f"{text}\n")

    def read(self, path):
        self.limits.begin_tick()
        text = f"0::{path}" if self._v2 else f"5:cpuset:/\n4:memory:{path}\n3:cpu,cpuacct:{path}\n0::/"
        found = self.limits.read(os.getpid(), text)
        return found.cpu_cores, found.memory_bytes, found.memory_left_bytes


@pytest.fixture(params=[1, 2])
def tree(request, tmp_path):
    return Tree(tmp_path, request.param)


def own_group(sysfs, controller):
    """The tree and the path at which this machine puts the tests, and so what they start."""
    entries = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    paths = {name: path for _, names, path in entries for name in names.split(",")}
    return (Tree(sysfs, 1), paths[controller]) if controller in paths else (Tree(sysfs, 2), paths[""])


def test_the_tightest_limit_among_the_ancestors_counts(tree):
    for path, cores, limit in ("/slurm", 64, 500 * GIB), ("/slurm/job", 2.5, 8 * GIB), ("/slurm/job/task", None, None):
        tree.cpu(path, cores)
        tree.memory(path, limit, used=7 * GIB, cached=2 * GIB)
    assert tree.read("/slurm/job/task") == (2.5, 8 * GIB, 3 * GIB)


def test_a_larger_limit_counts_where_neighbours_have_nearly_filled_it(tree):
    tree.memory("/pod", 16 * GIB, used=15 * GIB)
    tree.memory("/pod/trainer", 8 * GIB, used=GIB)
    assert tree.read("/pod/trainer") == (None, 16 * GIB, GIB)


def test_there_are_no_limits_without_a_tree_or_in_an_unlimited_group(tree):
    assert tree.read("/job") == (None, None, None)
    tree.cpu("/other")
    tree.memory("/other", used=GIB)
    assert tree.read("/other") == (None, None, None)


def test_a_mount_of_one_containers_group_holds_only_for_its_members(tree):
    tree.cpu("/", 2)
    tree.memory("/", GIB)
    assert tree.read("/") == (2, GIB, GIB)
    assert tree.read("/../neighbour") == (None, None, None)
    for members, path, expected in (os.getpid(), "/docker/own", (2, GIB, GIB)), (0, "/docker/other", (None,) * 3):
        for controller in "cpu", "memory":
            tree.write(controller, "/", {"cgroup.procs": members})
        assert tree.read(path) == expected


def test_files_that_make_no_sense_leave_their_figure_unknown(tree):
    tree.cpu("/job", 2)
    tree.memory("/job", GIB)
    tree.write("cpu", "/job", {"cpu.max": "100 0", "cpu.cfs_period_us": "N/A"})
    tree.write("memory", "/job", {"memory.stat": "active_file\n\n1 2 3"})
    assert tree.read("/job") == (None, GIB, None)


@pytest.mark.parametrize(("refresh_s", "limit"), [(3600, 4 * GIB), (0, 8 * GIB)])
def test_usage_is_read_on_every_tick_and_limits_now_and_then(tree, monkeypatch, refresh_s, limit):
    monkeypatch.setattr(cgroup_limits, "_REFRESH_S", refresh_s)
    tree.memory("/job", 4 * GIB)
    tree.read("/job")
    tree.memory("/job", 8 * GIB, used=GIB)
    assert tree.read("/job") == (None, limit, limit - GIB)


@pytest.mark.parametrize(("cores", "expected"), [(2, [None, 25, 0, None, 100]), (None, [None] * 5)])
def test_throttling_is_the_share_of_the_periods_since_the_last_tick(programs, tmp_path, cores, expected):
    pretenders, (tree, path) = Pretenders(programs, tmp_path), own_group(tmp_path, "cpu")
    child, found = pretenders.start(), []
    for periods, throttled in (1000, 900), (1040, 910), (1040, 910), (5, 0), (15, 10):
        tree.cpu(path, cores, periods, throttled)
        found.append(pretenders.process(child).cpu_throttled_pct)
    assert found == expected


def test_limits_come_from_the_given_sysfs(programs, tmp_path):
    (cpu, cpu_path), (memory, memory_path) = own_group(tmp_path, "cpu"), own_group(tmp_path, "memory")
    cpu.cpu(cpu_path, 1.5)
    memory.memory(memory_path, 4 * GIB, used=GIB)
    pid = programs.sleeper().pid
    found = process(snapshot("--pid", pid, "--sysfs", tmp_path, "--no-stacks", "--duration", 0.2), pid)
    assert (found["cpu_limit_cores"], found["cpu_throttled_pct"], found["children_cpu_pct"]) == (1.5, 0, 0)
    assert (found["memory_limit_bytes"], found["memory_left_bytes"]) == (4 * GIB, 3 * GIB)
