import csv
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests import needs
from tests.recordings import played
from tests.running import MLTOP, run

pytestmark = pytest.mark.slow


def test_the_ending_tells_the_format_and_only_the_owner_can_read_the_file(recording, tmp_path):
    (report := tmp_path / "report.html").write_text("earlier")
    assert run("export", recording, "-o", report).returncode == 0
    assert report.read_text(encoding="utf-8").lower().startswith("<!doctype html")
    assert [each.stat().st_mode & 0o777 for each in tmp_path.iterdir()] == [0o600]
    assert run("export", recording, "-o", tmp_path / "which.json").returncode == 2


def test_another_users_link_in_a_shared_folder_is_not_followed(recording, tmp_path):
    needs.root()
    tmp_path.chmod(0o1777)
    (kept := tmp_path / "kept").write_text("earlier")
    (link := tmp_path / "report.csv").symlink_to(kept)
    os.lchown(link, 54321, 54321)
    done = run("export", recording, "-o", link)
    assert (done.returncode, "another user's link" in done.stderr, kept.read_text()) == (1, True, "earlier")
    os.lchown(link, 0, 0)
    assert run("export", recording, "-o", link).returncode == 0
    assert link.is_symlink() and kept.read_text() != "earlier"


def test_a_part_is_chosen_by_time_and_process(recording):
    first = played(count=6)[0]
    trainer = next(each for each in first.processes if each.rank == 1)
    part = "--since", "1.5s", "--until", "3.5s", "--pid", trainer.pid
    events = json.loads(run("export", recording, "--format", "chrome", "-o", "-", *part).stdout)["traceEvents"]
    spans = [each for each in events if each.get("cat") == "phase,sampled"]
    assert {each["pid"] for each in spans} == {trainer.pid, *(each.pid for each in trainer.workers if each.profile)}
    edges_us = min(each["ts"] for each in spans), max(each["ts"] + each["dur"] for each in spans)
    assert [each / 1e6 - first.time.timestamp() for each in edges_us] == pytest.approx([1.5, 3.5], abs=0.001)


def test_a_launcher_stands_for_its_ranks_and_dev_stdout_appends(recording, tmp_path):
    processes = played(count=6)[0].processes
    launcher = next(each for each in processes if each.role == "launcher")
    (log := tmp_path / "log").write_text("earlier\n")
    with log.open("a") as file:
        options = ["--format", "csv", "-o", "/dev/stdout", "--pid", str(launcher.pid)]
        subprocess.run([MLTOP, "export", recording, *options], stdout=file, check=True)
    earlier, *lines = log.read_text(encoding="utf-8").splitlines()
    ranks = {int(row["rank"]) for row in csv.DictReader(lines) if row["rank"]}
    assert (earlier, ranks) == ("earlier", {each.rank for each in processes if each.ppid == launcher.pid})


def test_losses_are_stated(recording, tmp_path):
    (segment,) = shutil.copytree(recording, tmp_path / "cut").iterdir()
    segment.write_bytes(segment.read_bytes()[: segment.stat().st_size * 9 // 10])
    done = run("export", segment.parent, "--format", "speedscope", "-o", "/dev/null")
    assert (done.returncode, "cut off" in done.stderr) == (0, True)


def test_it_never_replaces_the_recording(recording, tmp_path):
    (segment,) = shutil.copytree(recording, tmp_path / "run").iterdir()
    lines = shutil.copy(segment, tmp_path / "copy")
    (tmp_path / "link").symlink_to(lines)
    before = lines.read_bytes()
    for source, output in ((segment.parent, segment), (lines, tmp_path / "link")):
        done = run("export", source, "--format", "csv", "-o", output)
        assert (done.returncode, "place of a recording" in done.stderr) == (1, True)
    assert lines.read_bytes() == segment.read_bytes() == before


def test_a_failure_leaves_the_earlier_file_and_nothing_else(recording, tmp_path):
    (file := tmp_path / "a.trace.json").write_text("earlier")
    full = run("export", recording, "-o", file, prefix=(needs.program("prlimit"), "--fsize=10000"))
    nobody = run("export", recording, "-o", file, "--pid", 123)
    assert (full.returncode, nobody.returncode) == (1, 1)
    assert ("File too large" in full.stderr, "PID 123" in nobody.stderr) == (True, True)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]


def test_ctrl_c_leaves_no_half_file(recording, tmp_path):
    script = """
import pathlib, signal, sys
from mltop.cli.destination import open_destination
signal.signal(signal.SIGINT, signal.default_int_handler)
with open_destination(sys.argv[1], pathlib.Path(sys.argv[2])) as destination:
    destination.write(bytes(2**21))
    signal.raise_signal(signal.SIGINT)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "a.csv", recording]).returncode == 130
    assert list(tmp_path.iterdir()) == []


def test_a_file_too_large_for_its_viewer_comes_with_a_remedy(recording):
    script = """
from mltop.cli import export, main
export._LIMITS["chrome"] = (1000, "")
main.main()
"""
    command = [sys.executable, "-c", script, "export", recording, "--format", "chrome", "-o", "/dev/null"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "too large for a browser" in said and "--since" in said
