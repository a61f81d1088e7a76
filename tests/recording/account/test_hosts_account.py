import pytest
from msgspec.structs import replace

from mltop.diagnosis.words import job_name
from mltop.feeds.cluster.summary import summarize
from mltop.model.profile import Op
from mltop.recording.account.comparison import compare
from mltop.recording.account.episodes import gather_episodes, names_member
from tests.diagnosis.simulated import was_assessed
from tests.made_rounds import DOWN, HOSTS, account, at, down, during, late, node, rounds, with_finding
from tests.recording.account.test_words import why_text


def said(written):
    return why_text(account(written).result())


def with_profile(snapshot, **fields):
    (process,) = snapshot.processes
    return replace(snapshot, processes=(replace(process, profile=replace(process.profile, **fields)),))


def test_a_job_on_several_hosts_is_one_job_that_loses_what_its_slowest_rank_does():
    run = account(rounds(10, n2=lambda _, second: node("n2", second, 1, "data", util=0))).result()
    (job,) = run.jobs
    assert (job_name(job), job.wall_s, job.budget["data"]) == ("Ranks 0-2 on n[1-3]", 10, 100)
    assert [(each.host, each.pid, each.phases["data"]) for each in job.members] == [
        ("n1", 100, 0),
        ("n2", 100, 100),
        ("n3", 100, 0),
    ]
    assert (run.host, run.wall_s, run.energy_wh, job.energy_wh) == ("n[1-3]", 10, 3, 3)


def test_a_comparison_names_the_straggler_that_only_one_run_has():
    def with_straggler(snapshot, _):
        return with_finding(snapshot, pids=(100,), hosts=("n2",))

    accounts = account(rounds(10)), account(rounds(10, n2=with_straggler))
    found = compare(*(each.result() for each in accounts), tuple(each.jobs[0] for each in accounts))
    assert found.summary.endswith("Only in B: It is straggler.")


def test_servers_are_apart_and_come_after_their_workers_and_lone_processes_stay_apart():
    def server(snapshot, second):
        return node(snapshot.host.name, second, snapshot.processes[0].rank - 1, "idle", role="ps")

    jobs = account(rounds(5, n2=server, n3=server)).result().jobs
    assert [(job_name(each), each.budget["idle"]) for each in jobs] == [
        ("PID 100 on n1", 0),
        ("Ranks 0-1 (ps) on n[2-3]", 100),
    ]
    alone = dict.fromkeys(HOSTS, lambda each, second: node(each.host.name, second, None, job=None))
    assert len(account(rounds(2, **alone)).result().jobs) == 3


def test_lone_processes_on_many_hosts_do_not_crowd_out_a_job():
    hosts = [f"n{number}" for number in range(300)]
    alone = dict.fromkeys(hosts[:-2], lambda each, second: node(each.host.name, second, None, job=None))
    assert job_name(account(rounds(1, hosts, **alone)).result().jobs[0]) == "Ranks 298-299 on n[298-299]"


def test_a_host_that_is_not_reached_adds_nothing_and_is_named_with_the_time():
    def late_and_idle(snapshot, second):
        return late(node("n2", second, 1, "data", util=0)) if 3 <= second < 7 else snapshot

    written = rounds(10, n2=late_and_idle, n3=during(range(10), down))
    whole = account(written)
    run = whole.result()
    assert [(each.wall_s, each.unreached_s, each.util_pct) for each in run.hosts] == [
        (10, 0, 100),
        (6, 4, 100),
        (0, 10, None),
    ]
    assert (run.jobs[0].phases["data"], run.energy_wh, was_assessed(run)) == (0, 1.6, False)
    assert whole.jobs[0].buckets.total().mean("rss_bytes") == 2 * 2**30
    assert f"n3 was never reached. {DOWN}" in said(written)
    assert "n2 was not reached for 4s. It is slow" in said(written)


def test_time_in_which_no_host_is_reached_is_stated_and_keeps_the_verdict_careful():
    written = rounds(10, ("n1",), n1=during([4, 5, 6], down))
    assert account(written).result().jobs[0].wall_s == 7
    assert "n1 was not reached for 3s" in said(written)
    assert "Could not tell" in said(written)
    assert not was_assessed(account(rounds(10, ("n1",), n1=during(range(1, 10), down))).result())


def test_findings_name_their_host_outlast_its_silence_and_are_said_once_when_alike():
    def hot(snapshot, second):
        return late(snapshot) if second == 2 else with_finding(snapshot, "gpu_throttled") if second < 6 else snapshot

    def hot_later(snapshot, second):
        return with_finding(snapshot, "gpu_throttled", since=8) if second >= 8 else snapshot

    run = account(rounds(10, n1=during(range(5), lambda each: hot(each, 0)), n2=hot, n3=hot_later)).result()
    assert [(each.summary, each.until) for each in gather_episodes(run)] == [
        ("n2: It is gpu_throttled. Likewise on n1.", at(5)),
        ("n3: It is gpu_throttled.", at(9)),
    ]


def test_a_finding_across_hosts_takes_over_from_their_own_and_names_ranks_not_pids():
    def slow(snapshot, second):
        across = {"hosts": ("n2", "n3"), "ranks": (1, 2), "since": 2} if second > 1 else {}
        return with_finding(snapshot, pids=(100,), **across)

    run = account(rounds(5, n1=during([0, 1], with_finding), n2=slow)).result()
    (found,) = run.findings
    assert (found.since, [names_member(found, each) for each in run.jobs[0].members]) == (at(0), [False, True, True])


def test_a_job_stands_still_while_a_lost_host_keeps_it_waiting():
    def waiting(snapshot):
        return with_profile(snapshot, unchanged_s=(snapshot.time - at(4)).total_seconds())

    def lost(snapshot):
        return with_finding(down(snapshot), "rank_lost", "critical", 5, hosts=("n3",), ranks=(2,))

    changes = dict.fromkeys(("n1", "n2"), during(range(5, 10), waiting))
    assert account(rounds(10, n3=during(range(5, 10), lost), **changes)).result().jobs[0].budget["stalled"] == 50


def test_summaries_give_ops_with_their_lines():
    op = Op(name="linear", phase="forward", pct=60, site="/src/model.py:88", source="rule")
    written = rounds(3, ("n1",), n1=lambda each, _: summarize(with_profile(each, ops=(op,))))
    (job,) = account(written).result().jobs
    assert (job.ops[0].name, job.ops[0].pct, job.ops[0].site) == ("linear", 60, op.site)
    assert job.phases["forward"] == pytest.approx(90)


def test_a_comparison_takes_a_silent_host_for_no_change_and_mentions_it():
    sides = account(rounds(24)), account(rounds(24, n3=during(range(6, 24), down)))
    found = compare(*(each.result() for each in sides), tuple(each.jobs[0] for each in sides))
    assert (found.significant, "In B, n3 was not reached for 18s." in found.notes) == (False, True)
