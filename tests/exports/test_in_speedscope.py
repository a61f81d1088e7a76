"""The real speedscope, from npm, reads the exports."""

import json
import os
import re
import subprocess
import tempfile
from datetime import timedelta
from pathlib import Path
from random import Random

import jsonschema
import pytest
from msgspec.structs import replace

from mltop.model.profile import StackFrame, TimedStack
from tests import needs
from tests.outputs.made import NOW, rank, snapshot
from tests.outputs.traces import assert_nested
from tests.recordings import played, save_lines
from tests.running import run

pytestmark = pytest.mark.slow

VERSION = "1.25.0"
FORMATS = ("chrome", "speedscope")


@pytest.fixture(scope="module")
def release():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mltop")
    if not (kept := cache / f"speedscope-{VERSION}").exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            options = ["--prefix", folder, "--ignore-scripts", "--no-audit", "--no-fund"]
            subprocess.run([needs.program("npm"), "install", *options, f"speedscope@{VERSION}"], check=True)
            Path(folder, "node_modules/speedscope/dist/release").rename(kept)
    return kept


@pytest.fixture
def shares_in(release, tmp_path):
    """Exports, and gives stderr and speedscope's phase shares by PID."""

    def load(path, form):
        done = run("export", path, "--format", form, "-o", file := tmp_path / "out.json")
        assert done.returncode == 0, done.stderr
        content = json.loads(file.read_bytes())
        if form == "chrome":
            assert_nested(content["traceEvents"])
        else:  # the validator is slow
            brief = [each | {"samples": each["samples"][:20]} for each in content["profiles"]]
            schema = json.loads((release / "file-format-schema.json").read_bytes())
            jsonschema.validate(content | {"profiles": brief}, schema)
        script, (bundle,) = Path(__file__).with_name("import_profile.cjs"), release.glob("speedscope-*.js")
        loaded = json.loads(subprocess.check_output([needs.program("node"), script, bundle, file]))
        assert loaded["warnings"] == []
        return done.stderr, {
            int(re.search(r"(?i)pid (\d+)", each["name"])[1]): {
                name.removeprefix("phase: "): pct for name, pct in each["shares"].items()
            }
            for each in loaded["profiles"]
        }

    return load


def assert_agrees(shares, path):
    members = [each for job in json.loads(run("why", path, "--json").stdout)["run"]["jobs"] for each in job["members"]]
    assert len(members) > 1
    for member in filter(lambda each: each["phases"], members):
        assert dict.fromkeys(member["phases"], 0) | shares[member["pid"]] == pytest.approx(member["phases"], abs=1)


@pytest.mark.parametrize("form", FORMATS)
def test_its_phase_shares_are_the_recordings(recording, shares_in, form):
    said, shares = shares_in(recording, form)
    assert said == ""
    assert_agrees(shares, recording)


def test_lines_without_timelines_give_what_they_can(shares_in, tmp_path):
    def bare(process):
        profile = process.profile and replace(process.profile, timeline=None)
        return replace(process, profile=profile, workers=tuple(map(bare, process.workers)))

    snapshots = [replace(each, processes=tuple(map(bare, each.processes))) for each in played(count=6)[:2]]
    said, shares = shares_in(lines := save_lines(tmp_path / "lines", snapshots), "speedscope")
    assert "trailing window" in said
    assert_agrees(shares, lines)
    done = run("export", lines, "--format", "chrome", "-o", "-")
    assert "--timeline" in done.stderr
    assert any(each["ph"] == "C" for each in json.loads(done.stdout)["traceEvents"])
    assert ",sampled" not in done.stdout


@pytest.mark.parametrize("form", FORMATS)
def test_odd_text_recursion_and_disordered_times_load(shares_in, tmp_path, form):
    random, words = Random(1), ["forward", "", '"\\%b\x1b[2J\x9b\u2028', "x" * 1000]
    frames = tuple(StackFrame(name=word, file=word, line=-(2**40), library=False) for word in words)

    def odd(number):
        timeline = tuple(
            TimedStack(
                thread=words[2],
                start_s=step / 50 - random.choice([1, 1, 1, 1.5]),
                duration_s=random.choice([0.02, 0.02, 0.02, 0.01, 0, 1e-6]),
                frames=tuple(random.choices(range(3), k=random.randrange(5))),
                phase=random.choice(words),
                op=random.choice(words),
            )
            for step in range(50)
        )
        profile = replace(rank(0).profile, frames=frames, timeline=timeline)
        process = replace(rank(0), profile=profile, rank=2**40, name=words[2])
        return snapshot(time=NOW + timedelta(seconds=number), processes=(process,))

    said, shares = shares_in(save_lines(tmp_path / "lines", map(odd, [1, 2, -90, -89, -89, 3, 4])), form)
    assert "clock went back" in said
    assert len(shares[100]) == len(words)
    assert not re.search("[\x1b\x9b]", (tmp_path / "out.json").read_text(encoding="utf-8"))
