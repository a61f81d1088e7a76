"""What the screens show once a job has ended."""

import functools

import pytest
from msgspec.structs import replace

from mltop.feeds.demo.feed import DemoFeed
from mltop.feeds.feed import FeedOptions
from mltop.model.ending import Ending
from tests.tui.cluster import cluster, later, operating
from tests.tui.scripted import LAUNCHER, OTHER_JOB, RANKS, START, demo, using

SAID = "Rank 5 ran out of GPU memory"


@functools.cache
def dying():
    feed = DemoFeed(FeedOptions(timeline=True, interactive=True), START, "out_of_memory")
    return (*feed.warm_up(), feed.play(1))


def test_the_leak_is_no_finding_beside_the_death_that_it_led_to():
    kinds = [[finding.kind for finding in each.findings] for each in dying()]
    assert ["memory_growth"] in kinds and max(map(len, kinds)) == 1


def test_an_ending_names_its_jobs_gpus():
    assert dying()[-1].endings[0].gpus == tuple(range(8))


async def test_the_process_screen_says_how_its_job_died_and_keeps_the_last_figures():
    async with using(160, 50, dying()[:110], pids=(RANKS[0],)) as user:
        assert SAID not in user.text
        await user.receive(*dying()[110:])
        then = user.lines[1:]
        for _ in range(30):
            await user.next_second()
        assert user.lines[1:] == then
        assert user.text.count(SAID) == 1 and "slurm-81234.out:40312" in user.text
        assert "GPU MEM 71.1 GiB" in user.text and "ends in" not in user.text
        await user.see("rank 1/16", "right_square_bracket")


@pytest.mark.parametrize(
    ("history", "said"), [(slice(None), "Last seen with:  rank 5"), (slice(-1, None), "no figures")]
)
async def test_so_it_does_if_the_job_had_gone_before_it_opened(history, said):
    async with using(snapshots=dying()[history], pids=(LAUNCHER,)) as user:
        assert SAID in user.text and said in user.text


@pytest.mark.parametrize(("history", "said"), [(slice(None), f"› {RANKS[5]}"), (slice(-1, None), "have gone")])
async def test_an_ending_leads_to_its_ranks_last_figures_if_there_are_any(history, said):
    async with using(snapshots=dying()[history]) as user:
        await user.see(f"out_of_memory  at {dying()[-1].endings[0].time:%T}", "F")
        await user.see(said, "enter")


async def test_another_jobs_death_is_only_counted():
    async with using(snapshots=dying()) as user:
        await user.press("enter")
        assert SAID not in user.text and "Other jobs: 1 finding" in user.lines[1]
        await user.see(SAID, "F")


@pytest.mark.parametrize(("pid", "listed"), [(OTHER_JOB, False), (RANKS[0], True), (LAUNCHER, True)])
async def test_with_pid_the_findings_have_only_that_jobs_ending(pid, listed):
    done = Ending(id="a", outcome="finished", summary="It is done.", time=START, pid=1)
    async with using(120, 60, dying(), pids=(pid,)) as user:
        await user.next_second(endings=(done, *user.latest.endings))
        assert "Other jobs" not in user.text
        await user.press("F")
        assert (SAID in user.text, "It is done." in user.text) == (listed, False)
        await user.press("escape", "escape", "F")
        assert SAID in user.text and "It is done." in user.text


@pytest.mark.parametrize("pids", [(), (OTHER_JOB,)])
async def test_a_job_that_finished_gets_a_line(pids):
    async with using(snapshots=[replace(demo()[-1], findings=())], pids=pids) as user:
        ending = Ending(id="a", outcome="finished", summary="It is done.", time=START, pid=OTHER_JOB)
        await user.next_second(processes=user.latest.processes[:-1], endings=(ending,))
        assert user.text.count("It is done.") == 1


async def test_so_does_one_on_another_host():
    first, second = (replace(each, findings=()) for each in cluster(2))
    ending = Ending(id="a", outcome="finished", summary="It is done.", time=START, host="node2")
    async with operating((first, replace(second, endings=(ending,))), 120, 30) as user:
        assert "It is done." in user.lines[1]


async def test_a_cluster_goes_back_to_its_last_figures_but_keeps_the_ending():
    gone = [replace(each, processes=(), findings=()) for each in later(cluster(), 1)]
    ending = replace(dying()[-1].endings[0], host="node2")
    found = replace(dying()[-1].findings[0], host="node2", ending=ending)
    gone[1] = replace(gone[1], findings=(found,), endings=(ending,))
    async with operating(cluster()) as user:
        await user.deliver("The job has ended", tuple(gone), None)
        assert "32 ranks" in user.lines[0] and SAID in user.text
        await user.see("3 GPUs", "down", "enter")
        assert SAID in user.text
