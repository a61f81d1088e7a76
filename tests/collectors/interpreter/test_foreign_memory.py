"""The job's memory changes while it is read, and may hold anything."""

import contextlib
import os
import random
import time
from datetime import datetime

import pytest

from benchmarks import reader_churn
from mltop.analysis.profile.ruleset import load_ruleset
from mltop.collectors.interpreter import memory, watched
from mltop.collectors.interpreter.interpreter import Interpreter, UnknownInterpreter
from tests.collectors.interpreter.reading import VERSIONS, python
from tests.jobs import churning
from tests.running import JOBS

pytestmark = pytest.mark.live
ROUNDS = 5000 if os.environ.get("MLTOP_PROPERTIES") == "long" else 120


class Corrupter:
    """Stands in for `os.pread`, and replaces some words with extremes, with noise, or with other words that it saw."""

    def __init__(self, seed):
        self.chance, self.share, self.reads = random.Random(seed), 0, 0
        self._pread, self._seen = os.pread, [bytes(8)]

    def __call__(self, descriptor, size, address):
        self.reads += 1
        data, chance = bytearray(self._pread(descriptor, size, address)), self.chance
        if data:
            at = chance.randrange(len(data)) & ~7
            self._seen = [*self._seen[-200:], data[at : at + 8].ljust(8, b"\0")]
            if chance.random() < self.share:
                extreme = chance.choice([0, 1, 2**31, 2**63, 2**64 - 1, address]).to_bytes(8, "little")
                data[at : at + 8] = chance.choice([extreme, chance.randbytes(8), *chance.choices(self._seen, k=2)])
        return bytes(data[:size])


@pytest.mark.parametrize("version", VERSIONS)
def test_corrupted_memory_raises_nothing_and_ends_every_walk(programs, monkeypatch, tmp_path, version):
    (tmp_path / "rules.toml").write_text(churning.RULES)
    rules = load_ruleset((tmp_path / "rules.toml",)).state_rules
    monkeypatch.setattr(memory.os, "pread", corrupter := Corrupter(version))
    monkeypatch.setattr(watched, "_FIRST_LOOK_S", 0)
    monkeypatch.setattr(watched, "_LOOK_S", 0)
    for job in (("objects.py",), ("churning.py", 0.9)):
        pid, corrupter.share = programs.ready(python(version), JOBS / job[0], *job[1:]).pid, 0
        with contextlib.closing(watched.WatchedProcess((pid, datetime.now()), rules, lambda _: True)) as process:
            for _ in range(ROUNDS):
                corrupter.share, corrupter.reads = corrupter.chance.choice([0.002, 0.02, 0.2]), 0
                process.visit(True, 0)
                process.take(0)
                assert 0 < corrupter.reads <= 6 * watched.READS_PER_TASK
    corrupter.share = 0.1
    for _ in range(ROUNDS // 4):
        with contextlib.suppress(memory.Unreadable, UnknownInterpreter):
            Interpreter(pid).memory.close()


def test_a_job_that_churns_objects_threads_and_code_gives_no_wrong_value():
    for counts in reader_churn.measure([python(version) for version in VERSIONS], 3, idle_share=0.7).values():
        assert counts["values"] and counts["samples"]
        assert counts["wrong values"] == 0


def test_no_value_is_wrong_when_the_reader_is_held_up_between_two_reads(monkeypatch):
    """Meanwhile, the job frees the object being read, and makes another with other keys at its address."""
    pread, chance = os.pread, random.Random(0)

    def held_up(*arguments):
        if chance.random() < 0.01:
            time.sleep(chance.random() * 0.002)
        return pread(*arguments)

    monkeypatch.setattr(memory.os, "pread", held_up)
    for version in (VERSIONS[0], VERSIONS[-1]):
        (counts,) = reader_churn.measure([python(version)], ROUNDS / 60, idle_share=0, round_s=0).values()
        assert counts["values"] and counts["wrong values"] == 0
