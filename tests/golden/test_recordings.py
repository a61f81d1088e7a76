"""What the commands make of the recordings that earlier releases stored."""

from pathlib import Path

import pytest

from mltop.outputs.export.metrics import render_metrics
from mltop.recording.reader import Recording
from tests.golden.harness import check, digest, export, json_outline, mltop, page_text

ONE_HOST, HOSTS, OLDEST = "b22d0a0/recording", "schema-1-hosts/recording", "schema-1/recording"
each_recording = pytest.mark.parametrize("path", [ONE_HOST, HOSTS, OLDEST], ids=lambda path: Path(path).parent.name)


@pytest.fixture(autouse=True)
def among_frozen_recordings(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1] / "recording/frozen")


@each_recording
def test_why_and_replay(path):
    sections = {
        "why": mltop("why", path, "--fail-on", "warning"),
        "why, narrow and in ASCII": mltop("why", path, "--ascii", "--since", "2s", columns=60),
        "why --json": json_outline(mltop("why", path, "--json"), digested=["snapshots"]),
        "replay": mltop("replay", path),
        "replay, narrow": mltop("replay", path, columns=60),
        "replay, wide": mltop("replay", path, columns=200),
        "replay --json": digest(mltop("replay", path, "--json", "--timeline")),
    }
    check(f"{Path(path).parent}-why", sections)


@each_recording
def test_exports(path):
    table = export(path, "csv")
    sections = {
        "csv, first rows": "".join(table.splitlines(keepends=True)[:8]),
        "csv": digest(table),
        "chrome": digest(export(path, "chrome")),
        "speedscope": digest(export(path, "speedscope")),
        "html": page_text(export(path, "html")),
    }
    check(f"{Path(path).parent}-exports", sections)


def test_one_process_and_one_host():
    sections = {
        "replay --pid": mltop("replay", ONE_HOST, "--pid", 48214),
        "export --pid": digest(export(ONE_HOST, "chrome", "--pid", 48214)),
        "replay --hosts": mltop("replay", HOSTS, "--hosts", "n2"),
        "why --hosts": mltop("why", HOSTS, "--hosts", "n1"),
    }
    check("selection", sections)


def test_diff():
    sections = {
        "diff": mltop("diff", OLDEST, ONE_HOST),
        "diff with several hosts": mltop("diff", ONE_HOST, HOSTS),
        "diff --json": json_outline(mltop("diff", ONE_HOST, HOSTS, "--json"), digested=["a", "b"]),
    }
    check("diff", sections)


def test_metrics():
    def metrics(path):
        *_, (_, last) = Recording(Path(path)).rounds()
        return render_metrics(last).decode()

    check("metrics", {"one host": metrics(ONE_HOST), "several hosts": digest(metrics(HOSTS))})
