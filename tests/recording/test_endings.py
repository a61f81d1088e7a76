"""What the commands make of a recording in which a job ends."""

import functools
import json
from signal import SIGTERM

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from mltop.model.ending import Ending
from mltop.model.log import LogLine
from mltop.outputs.export.metrics import render_metrics
from mltop.recording.account.progress import JobsProgress
from mltop.recording.reader import Recording
from tests import made_rounds
from tests.diagnosis.test_endings import DEATH_S, RAISED, at, ranks, waiting, watch
from tests.golden.harness import export, mltop
from tests.outputs import made
from tests.recordings import read, record, record_rounds, save_lines

SAID = "Rank 1 raised ValueError at train.py:11: bad."


@functools.cache
def crashed():
    return watch(*ranks(), ends={0: (11.7, -SIGTERM), 1: (11.5, 1), 2: (11.7, -SIGTERM)}, events=[RAISED], rate_hz=30)


def exiting(status):
    return watch(*ranks(2), ends={0: (2.5, status), 1: (2.5, status)}, seconds=5, rate_hz=30)


def why(path, *options):
    document, _, status = mltop("why", path, "--json", "--fail-on", "critical", *options).partition("[exit status] ")
    return json.loads(document), int(status or 0)


@pytest.fixture
def crash(tmp_path):
    return record(tmp_path / "run", crashed())


def test_a_crash_has_one_time_and_fails_the_check(crash):
    report, status = why(crash)
    (found,) = report["findings"]
    assert (status, found["kind"], found["until"]) == (3, "crashed", found["since"])
    assert report["endings"] == [found["ending"]] == [report["run"]["jobs"][0]["ending"]]
    text = mltop("why", crash)
    assert "CRITICAL  crashed  at 20" in text and "out.log:7" in text
    assert SAID in text.partition("\nEnd ")[2]


@pytest.mark.parametrize(("status", "outcome", "verdict"), [(0, "finished", 0), (None, "unknown", 4)])
def test_only_a_job_that_finished_gets_an_all_clear_however_short(tmp_path, status, outcome, verdict):
    report, exit_status = why(record(tmp_path / "run", exiting(status)))
    assert (report["run"]["jobs"][0]["ending"]["outcome"], report["findings"], exit_status) == (outcome, [], verdict)


@pytest.mark.parametrize(("status", "verdict"), [(0, 0), (None, 4), (1, 3)])
def test_a_job_that_was_never_seen_has_its_ending(tmp_path, status, verdict):
    last = exiting(status)[-1]
    path = record(tmp_path / "run", [last])
    assert why(path)[1] == verdict
    assert " ".join(mltop("why", path).split()).count(last.endings[0].summary) == 1


@pytest.mark.parametrize("listed", [True, False])
def test_an_exit_in_a_recording_without_endings_is_unknown(tmp_path, listed):
    *running, last = crashed()[:DEATH_S]
    assert why(record(tmp_path / "running", [*running, last]))[1] == 0
    gone = replace(last, processes=tuple(replace(each, state="exited") for each in last.processes if listed))
    report, status = why(record(tmp_path / "gone", [*running, gone]))
    assert ([each["outcome"] for each in report["endings"]], status) == (["unknown"], 4)


def test_the_last_version_of_an_ending_replaces_earlier_ones_and_the_lost_rank():
    ends = {0: (25, -SIGTERM), 1: (DEATH_S, 1), 2: (25, -SIGTERM)}
    snapshots = watch(waiting(), waiting(), waiting(), ends=ends, events=[RAISED], rate_hz=30)
    assert "rank_lost" in {each.kind for snapshot in snapshots for each in snapshot.findings}
    (found,) = snapshots[-1].findings
    ending = replace(found.ending, outcome="out_of_memory")
    revised = replace(found, id="revised", kind="out_of_memory", ending=ending)
    snapshots.append(replace(snapshots[-1], time=at(31), findings=(revised,), endings=(ending,)))
    run = made_rounds.account([*zip(snapshots)]).result()
    assert (run.findings, run.endings) == ((replace(revised, until=revised.since),), (ending,))


def test_a_later_job_with_the_same_id_has_not_ended():
    again = tuple(replace(each, pid=each.pid + 9, start_time=at(20)) for each in crashed()[5].processes)
    run = made_rounds.account([*zip([*crashed(), replace(crashed()[-1], time=at(31), processes=again)])]).result()
    assert (run.jobs[0].ending, [each.kind for each in run.findings]) == (None, ["crashed"])


@pytest.mark.parametrize(("part", "count"), [("--until=9s", 0), ("--since=9s", 1), ("--since=20s", 0)])
def test_an_ending_counts_only_in_the_part_in_which_it_happened(crash, part, count):
    report, _ = why(crash, part)
    assert (len(report["findings"]), len(report["endings"])) == (count, count)


@pytest.mark.parametrize(("option", "shown"), [("--pid=100", True), ("--pid=7", False), ("--user=lin", False)])
def test_a_replay_shows_only_the_chosen_jobs_ending(tmp_path, option, shown):
    last = crashed()[-1]
    ending = replace(last.endings[0], user="ada")
    found = replace(last.findings[0], ending=ending)
    last = replace(last, processes=(made.process(7, user="lin"),), endings=(ending,), findings=(found,))
    text = mltop("replay", record(tmp_path / "run", [last]), option)
    assert (SAID in text, "[exit status]" in text) == (shown, False)


@pytest.mark.parametrize(("gpus", "shown"), [((0, 1), True), ((0,), False), ((), False), (None, True)])
def test_a_replay_shows_only_the_endings_on_the_chosen_gpu(tmp_path, gpus, shown):
    last = crashed()[-1]
    ending = replace(last.endings[0], gpus=gpus)
    found = replace(last.findings[0], ending=ending)
    last = replace(last, gpus=(made.gpu(0), made.gpu(1)), processes=(), endings=(ending,), findings=(found,))
    assert (SAID in mltop("replay", record(tmp_path / "run", [last]), "--gpu=1")) == shown


def test_a_death_on_a_host_that_is_left_out_is_no_all_clear(tmp_path):
    last = crashed()[-1]
    died = made_rounds.during(range(17, 20), lambda each: replace(each, findings=last.findings, endings=last.endings))
    paths = [record_rounds(tmp_path / str(len(each)), made_rounds.rounds(20, **each)) for each in ({}, {"n2": died})]
    assert ["Could not tell" in mltop("why", each, "--hosts", "n1") for each in paths] == [False, True]


def test_the_recorder_says_it_last():
    jobs = JobsProgress()
    for snapshot in crashed():
        jobs.add((snapshot,))
    assert jobs.describe()[-1].startswith(SAID)


def test_the_seek_bar_marks_an_ending_once(crash):
    assert Recording(crash).alarms.strip() == "C"


def test_an_ending_that_stays_takes_no_more_room(tmp_path):
    def size(name, snapshot):
        folder = record(tmp_path / name, [replace(snapshot, time=at(second)) for second in range(300)])
        return sum(each.stat().st_size for each in folder.iterdir())

    last = crashed()[-1]
    assert size("with", last) - size("without", replace(last, findings=(), endings=())) < 2000


def test_the_exports_and_diff_tell_it(crash, tmp_path):
    events = json.loads(export(crash, "chrome").partition("[stderr]")[0])["traceEvents"]
    (mark,) = [each for each in events if each.get("cat") in ("ending", "finding")]
    assert (mark["ph"], mark["name"], mark["args"]["ranks"]) == ("i", "crashed", [1])
    assert "<code>out.log:7</code><pre>line 7</pre>" in export(crash, "html")
    compared = mltop("diff", crash, record(tmp_path / "good", exiting(0)))
    assert f"The end of A: {SAID}" in compared and "The end of B: Ranks 0-1 finished." in compared
    families = text_string_to_metric_families(render_metrics((crashed()[-1],)).decode())
    (sample,) = next(each.samples for each in families if each.name == "mltop_ending_time_seconds")
    assert (sample.labels["cause"], sample.labels["rank"], sample.value) == ("exception", "1", at(11.5).timestamp())


def test_a_secret_in_an_ending_is_masked_as_it_is_read(tmp_path):
    last, secret = crashed()[-1], "curl -u ada:swordfish"
    op = replace(last.endings[0].last_op, code='get(url, auth=("ada", "swordfish"))')
    ending = replace(last.endings[0], summary=secret, message=secret, command=("--db-pw", "swordfish"), last_op=op)
    found = replace(last.findings[0], summary=secret, ending=ending, lines=(LogLine("out.log", 1, secret),))
    path = save_lines(tmp_path / "run", [replace(last, endings=(ending,), findings=(found,))])
    printed = mltop("replay", path, "--json")
    assert "curl -u" in printed and "swordfish" not in printed


@pytest.mark.parametrize("change", [{"time": at(0).replace(tzinfo=None)}, {"time": at(0).replace(year=9999)}])
def test_an_ending_at_an_impossible_time_is_damage(tmp_path, change):
    odd = replace(crashed()[-1], endings=(Ending(id="a", outcome="finished", summary="", **change),))
    snapshots, losses = read(save_lines(tmp_path / "run", [crashed()[-2], odd]))
    assert (len(snapshots), len(losses)) == (1, 1)
