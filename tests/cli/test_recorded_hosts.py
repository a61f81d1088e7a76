"""The commands that make and read a recording, with several hosts."""

import json

import pytest

from tests.made_rounds import down, during, rounds, with_finding
from tests.recordings import read, record_rounds
from tests.running import eventually, run
from tests.web.serving import fetch, start

pytestmark = pytest.mark.live

VIA = """sh -c '[ "$0" = up ] && exec "$@"; echo "no route to $0" >&2; exit 255' {host}"""
ONE_UP = "--demo", "--gpu", 0, "--no-stacks", "--via", VIA, "--hosts"


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return record_rounds(tmp_path_factory.mktemp("hosts") / "run", rounds(4, n3=during([1, 2], down)))


def test_record_keeps_every_round_and_says_who_was_not_reached(tmp_path):
    done = run("record", "-o", tmp_path / "run", "-i", 0.3, "--duration", 0.6, *ONE_UP, "gone,up")
    assert (done.returncode, "no route to gone" in done.stderr, "gone was never" in done.stderr) == (0, True, True)
    snapshots, losses = read(tmp_path / "run")
    assert ([(each.host.name, bool(each.gpus)) for each in snapshots[:2]], losses) == (
        [("gone", False), ("up", True)],
        [],
    )


def test_record_fails_and_leaves_nothing_when_no_host_is_reached(tmp_path):
    done = run("record", "-o", tmp_path / "run", "-i", 0.1, "--duration", 0.2, *ONE_UP, "gone")
    assert (done.returncode, "no host was reached" in done.stderr, list(tmp_path.iterdir())) == (1, True, [])


def test_serve_takes_summaries_from_all_hosts(programs):
    _, url = start(programs, *ONE_UP, "gone,up")
    eventually(lambda: b'mltop_host_up{host="up"} 1' in fetch(f"{url}metrics").body)
    assert [each["remote"]["summary"] for each in json.loads(fetch(f"{url}snapshot.json").body)] == [False, True]


def test_hosts_chooses_among_the_recorded_ones(recording):
    lines = run("replay", recording, "--json", "--hosts", "n3,N1").stdout.splitlines()
    assert [json.loads(each)["host"]["name"] for each in lines] == ["n1", "n3"] * 4
    report = json.loads(run("why", recording, "--json", "--hosts", "n[2-3]").stdout)
    assert [(each["name"], each["unreached_s"]) for each in report["run"]["hosts"]] == [("n2", 0), ("n3", 2)]
    done = run("export", recording, "--format", "csv", "-o", "-", "--hosts", "n3", "--pid", 100)
    assert (done.stdout.count(",n3,process,"), "n3 was not reached for 2s" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (("why", "--hosts", "n[3-5]"), 1, "has no host n[4-5]. It has n[1-3]"),
        (("why", "--slurm", 7), 2, "Give it to `mltop record`"),
        (("export", "-o", "-", "--via", "ssh"), 2, "Give it to `mltop record`"),
        (("replay", "--pid", 100), 2, "Choose one of n[1-3] with --hosts"),
    ],
)
def test_a_choice_that_cannot_be_met_is_explained(recording, arguments, status, words):
    done = run(*arguments, recording)
    assert (done.returncode, done.stdout, words in done.stderr) == (status, "", True)


@pytest.mark.parametrize(("severity", "status"), [("warning", 4), ("info", 0)])
def test_leaving_out_the_host_with_the_cause_gives_no_all_clear(tmp_path, severity, status):
    written = rounds(10, n3=lambda snapshot, _: with_finding(snapshot, severity=severity))
    done = run("why", record_rounds(tmp_path / "run", written), "--hosts", "n1", "--fail-on", "warning")
    assert done.returncode == status
    assert ("Could not tell" in done.stdout) == (status == 4)
