"""Long simulated runs, step by step. Their profiles are exact, so that hours take a second."""

import pickle
import random
from collections import Counter, deque
from datetime import timedelta

import pytest
from msgspec.structs import replace

from mltop.diagnosis.engine import Diagnosis
from mltop.model.process import GpuUse
from mltop.model.profile import PHASES, Op, Profile
from mltop.model.progress import Progress
from tests.diagnosis import simulated as sim
from tests.diagnosis.cluster import simulated as cluster
from tests.made_rounds import account
from tests.outputs import made

USUAL = {"data": 0.008, "forward": 0.05, "backward": 0.1}


def more(phase, seconds, start=200, end=10**6):
    return lambda time, step: USUAL | {phase: USUAL.get(phase, 0) + seconds * (start <= time < end)}


def rank(number, phases_of, tick_s, window_s, counter=lambda step: {}, **fields):
    """Yield the process at each tick. `phases_of` gives the seconds of the step that starts at a time."""
    now, step, stepped_at, left, window = 0, 0, 0, deque(), deque(maxlen=max(window_s // tick_s, 1))
    while True:
        spent, tick_end = Counter(), now + tick_s
        while now < tick_end:
            left = left or deque(phases_of(now, step).items())
            phase, seconds = left.popleft()
            if now + seconds > tick_end:
                left.appendleft((phase, now + seconds - tick_end))
            spent[phase] += min(seconds, tick_end - now)
            now = min(now + seconds, tick_end)
            step, stepped_at = (step, stepped_at) if left else (step + 1, now)
        window.append(spent)
        shares = {name: 100 * seconds / tick_s / len(window) for name, seconds in sum(window, Counter()).items()}
        profile = Profile(
            thread="MainThread",
            samples=500,
            lost_pct=0,
            margin_pct=3,
            step_unit="optimizer",
            window_s=tick_s * len(window),
            phases=dict.fromkeys(PHASES, 0) | shares,
            current_op=Op(name=phase, phase=phase, pct=1, source="rule"),
        )
        progress = Progress(**{"step": step, "unchanged_s": now - stepped_at, "source": "loop"} | counter(step))
        yield made.process(100 + number, profile=profile, profile_state="ok", progress=progress, cpu_pct=99, **fields)


def play(*jobs, seconds=500, tick_s=1, window_s=10, diagnosis=None, **fields):
    diagnosis = diagnosis or Diagnosis()
    in_job = [
        {"job": "job", "rank": number, "world_size": len(jobs)} if jobs[1:] else {} for number in range(len(jobs))
    ]
    ranks = [rank(number, each, tick_s, window_s, **fields, **in_job[number]) for number, each in enumerate(jobs)]
    for time in range(tick_s, seconds + 1, tick_s):
        at = made.NOW + timedelta(seconds=time)
        last = diagnosis.attach(made.snapshot(time=at, interval_s=tick_s, processes=tuple(map(next, ranks))))
        yield replace(last, findings=tuple(each for each in last.findings if each.kind == "slowed_down"))


def last_finding(*jobs, **options):
    *_, last = play(*jobs, **options)
    (found,) = last.findings
    return found


def test_a_jump_is_told_with_its_time_its_size_and_its_phase():
    found = last_finding(more("data", 0.439))
    assert "a step went from 158 ms to 597 ms. The time in data loading grew most, from 8 to 447 ms." in found.summary
    assert 190 <= (found.since - made.NOW).total_seconds() <= 202
    assert "since about step 1,2" in found.summary


@pytest.mark.parametrize(
    "job",
    [more("data", 0.439, 600), lambda time, step: USUAL | {"data": 0.008 + 0.439 * min(time / 28_000, 1)}],
    ids=["jump", "creep"],
)
def test_it_holds_through_a_night_in_bounded_memory_and_is_in_the_account(job):
    diagnosis = Diagnosis()
    night = list(play(job, seconds=8 * 3600, tick_s=20, diagnosis=diagnosis))
    (found,) = account([(each,) for each in night]).result().findings
    now_s, before_s = (each.value for each in found.evidence[:2])
    assert (before_s, now_s) == (pytest.approx(0.158, rel=0.02), pytest.approx(0.597, rel=0.01))
    assert found.until - found.since > timedelta(hours=7.5)
    assert len(pickle.dumps(diagnosis._checker._history.runs)) < 8000


def test_it_ends_when_the_pace_is_back():
    shown = [bool(each.findings) for each in play(more("other", 0.2, 200, 300), seconds=400)]
    assert (shown[210], shown[260], shown[300], shown[350]) == (False, True, True, False)


def test_the_growing_window_of_why_does_not_blur_it():
    found = last_finding(more("data", 0.439, 60), seconds=120, window_s=120)
    assert "from 158 ms to 597 ms. The time in data loading grew most, from 8 to 44" in found.summary


def test_a_counter_that_restarts_with_each_epoch_keeps_its_history():
    found = last_finding(more("data", 0.2), counter=lambda step: {"step": step % 100, "epoch": step // 100})
    assert "158 ms to 358 ms" in found.summary
    assert "since" not in found.summary


def test_a_job_gets_one_finding_which_names_the_rank_that_works_longer():
    waits = more("backward", 0.3)
    found = last_finding(waits, more("data", 0.3), waits)
    assert (found.ranks, found.summary[:10]) == ((1,), "Ranks 0-2 ")
    assert "The time of rank 1 in data loading" in found.summary


def test_on_a_gpu_a_longer_wait_is_the_device_or_a_peer():
    found = last_finding(*[more("sync", 0.3)] * 2, gpus=(GpuUse(index=0),))
    assert ("the cause is there" in found.advice, "slower peer" in found.advice) == (True, True)


def test_a_job_on_several_hosts_gets_one_finding():
    def progress(time):
        return Progress(step=min(10 * time, 450 + time * 2), unchanged_s=0, source="loop")

    program = sim.Program(None, progress=progress)
    assert cluster.sole([program], [program], seconds=110, steady=True).hosts == ("n1", "n2")


def every(steps, phase, seconds, start=200):
    return lambda time, step: USUAL | ({phase: seconds} if time > start and step % steps == 0 else {})


def noisy(time, step):
    return {"forward": 0.158 * random.Random(step).lognormvariate(0, 0.6)}


@pytest.mark.parametrize(
    ("job", "options"),
    [
        (more("forward", 0.5, 0, 60), {}),
        (more("data", 0.5, 12), {}),
        (more("data", 0.03), {}),
        (more("data", 0.5, 200, 220), {}),
        (every(20, "evaluation", 30), {}),
        (every(200, "other", 40), {}),
        (every(1, "checkpoint", 0.2), {}),
        (every(8, "data", 6, start=0), {}),
        (noisy, {}),
        (more("forward", 0.5), {"counter": lambda step: {"source": "loop" if step < 1266 else "tqdm"}}),
        (more("forward", 0.5), {"counter": lambda step: {"step": step % 1266, "epoch": step % 1266 / 100}}),
    ],
    ids=[
        *("slow start", "fast start", "a little slower", "a hiccup", "evaluation", "evaluation in unknown code"),
        *("short checkpoints", "bursts", "noise", "another counter", "another run"),
    ],
)
def test_what_only_looks_like_a_slowdown(job, options):
    seen = list(play(job, **options))
    assert [each.findings[0].summary for each in seen if each.findings] == []
    assert "slowed_down" not in [each.kind for each in seen[-1].unchecked]


def test_ranks_that_wait_for_rank_0_to_evaluate_have_not_slowed_down():
    assert not any(each.findings for each in play(every(20, "evaluation", 3), every(20, "communication", 3)))


def test_a_run_of_bad_luck_among_very_uneven_steps_is_no_slowdown():
    chance = random.Random(9)  # from 940 s on, its steps are over 30% slower than its best
    seen = play(lambda time, step: {"forward": chance.lognormvariate(0, 1)}, seconds=1100, tick_s=2)
    assert not any(each.findings for each in seen)
