"""Simulated NCCL ranks as real processes, and an `NcclWatch` on them."""

import asyncio
import os
import sys
import time
from datetime import datetime, timedelta, timezone

from msgspec.structs import replace

from mltop.analysis.network.nccl.tracker import NcclTracker
from mltop.feeds.live.nccl import NcclWatch
from mltop.model.job import Job
from mltop.model.process import Process
from mltop.model.snapshot import Host, Snapshot
from tests.running import JOBS
from tests.standin import nccl


class Rank:
    def __init__(self, child, folder, **fields):
        self.child, self.pid, self.folder = child, child.pid, folder
        self.process = Process(pid=child.pid, **{"start_time": datetime.now(timezone.utc)} | fields)

    def run(self, statement):
        self.child.stdin.write(f"{statement}\n".encode())
        self.child.stdin.flush()
        assert self.child.stdout.readline()

    def reply(self, content):
        (self.folder / "next").write_bytes(content)
        (self.folder / "next").replace(self.folder / "reply")

    @property
    def heard(self):
        return (self.folder / "heard").read_text().splitlines()


class Node:
    def __init__(self, programs, folder):
        self._programs, self._folder = programs, folder
        self.ranks = []

    def start(self, *arguments, libraries=None, env=None, age_s=0, prefix=(), **fields):
        folder = self._folder / f"rank{len(self.ranks)}"
        libraries = [nccl.library(folder / "libnccl.so.2")] if libraries is None else libraries
        folder.mkdir(exist_ok=True)
        (folder / "heard").touch()
        command = [*prefix, sys.executable, "-IS", JOBS / "nccl_job.py", *libraries, "--folder", folder, *arguments]
        environment = {"NCCL_CONF_FILE": os.devnull} | {name: str(value) for name, value in (env or {}).items()}
        child = self._programs.ready(*command, env=environment, cwd=folder)
        self.ranks.append(
            Rank(child, folder, start_time=datetime.now(timezone.utc) - timedelta(seconds=age_s), **fields)
        )
        return self.ranks[-1]

    def watch(self, *ranks, ras=False):
        watch = Watch(ranks, ras)
        self._programs.callback(watch.close)
        return watch


class Watch(NcclWatch):
    def __init__(self, ranks, ras):
        super().__init__(NcclTracker(), ras=ras)
        self._processes = tuple(rank.process for rank in ranks)

    async def tick(self):
        names = dict.fromkeys(each.job for each in self._processes)
        jobs = [Job(id=name, pids=tuple(each.pid for each in self._processes if each.job == name)) for name in names]
        snapshot = Snapshot(
            time=datetime.now(timezone.utc),
            interval_s=1,
            host=Host(name="node"),
            processes=self._processes,
            jobs=tuple(jobs),
        )
        await self.collect(snapshot, 30, last=True)
        snapshot = replace(snapshot, processes=self._tracker.attach(snapshot, self.gpu_mapped))
        return self.attach(snapshot, time.monotonic())

    async def until(self, check):
        deadline = time.monotonic() + 30
        while not check(snapshot := await self.tick()):
            assert time.monotonic() < deadline, snapshot
            await asyncio.sleep(0.02)
        return snapshot

    async def nccl(self, check=lambda found: True):
        """Of the first rank."""
        snapshot = await self.until(lambda each: each.processes[0].nccl and check(each.processes[0].nccl))
        return snapshot.processes[0].nccl

    async def ras(self, check=lambda found: found.state != "pending"):
        """Of the first job."""
        return (await self.until(lambda each: each.jobs[0].ras and check(each.jobs[0].ras))).jobs[0].ras
