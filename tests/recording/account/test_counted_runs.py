"""Simulated jobs with a counter, through the real step clock, and then summed up and compared."""

import functools
import math
import sys

import pytest
from msgspec.structs import replace

from mltop.model.comparison import SettingChange
from mltop.model.progress import Progress
from mltop.outputs.html.report import render_report
from mltop.outputs.text.comparison import draw_comparison
from mltop.recording.account.progress import JobsProgress
from tests import made_rounds
from tests.analysis.profile.simulated_loops import at, changing
from tests.analysis.profile.test_progress import FOUND, Watch, paced
from tests.outputs import made
from tests.recording.account.test_uneven_runs import compared
from tests.recording.account.test_words import text, why_text
from tests.recordings import read, record


def rounds(processes):
    listed = (replace(each, start_time=made.NOW, command=("train.py",)) for each in processes)
    return [(made.snapshot(time=made_rounds.at(second), processes=(each,)),) for second, each in enumerate(listed)]


def account(processes):
    return made_rounds.account(rounds(processes))


@functools.cache
def run(step_s, seed=0, jitter=0.03, unit="optimizer", **values):
    def step(number, now, chance):
        return [(at(12), step_s * chance.lognormvariate(0, jitter))]

    return account(Watch(step, 25, seed=seed).run(25, replace(FOUND, unit=unit), **values))


def test_a_night_that_slowed_down_and_diverged_says_so():
    watch = Watch(changing(paced(0.158), 40, paced(0.597)), 100)
    values = {"total_steps": 50_000, "num_workers": 0}
    night = watch.run(60, loss=2.31, gradient_norm=1.0, **values)
    night += watch.run(40, loss=1.83, gradient_norm=math.nan, **values)
    whole = account(night)
    (job,) = whole.result().jobs
    assert [each.step_s for each in job.step_periods] == pytest.approx([0.158, 0.597], rel=0.02)
    assert (job.step_periods[1].start - job.start).total_seconds() == pytest.approx(41, abs=2)
    assert job.step_s == job.members[0].step_s == pytest.approx(100 / (40 / 0.158 + 60 / 0.597), rel=0.03)
    first, last, since = night[0].progress.step, night[-1].progress.step, made_rounds.at(60).astimezone()
    far = f"Step {first} to {last} of 50,000. Loss 2.31 to 1.83."
    far += f" The gradient norm was NaN or infinite from {since:%F %T} to the end."
    for said in (" ".join(why_text(whole.result()).split()), render_report(whole)):
        assert far in said
        assert "{:.0f} ms to {:.0f} ms".format(*(1000 * each.step_s for each in job.step_periods)) in said
        assert "~" not in said.rpartition("</style>")[2].partition("<footer")[0]
    jobs = JobsProgress()
    for snapshots in rounds(night):
        jobs.add(snapshots)
    assert jobs.describe() == [f"PID 1: {far}"]


def test_a_slow_spell_in_the_middle_is_a_period_and_a_skipped_step_is_forgotten():
    watch = Watch(changing(paced(0.1), 30, changing(paced(0.3), 45, paced(0.1))), 80)
    looks = [
        each for norm, count in ((1.0, 9), (math.inf, 1), (1.0, 70)) for each in watch.run(count, gradient_norm=norm)
    ]
    (job,) = account(looks).result().jobs
    assert [each.step_s for each in job.step_periods] == pytest.approx([0.1, 0.3, 0.1], rel=0.1)
    assert job.progress.gradient_norm_not_finite_since is None


@pytest.mark.parametrize(
    ("step", "shown", "step_s"),
    [
        (paced(0.05, every=100, extra_s=2), lambda step: step, 0.05),  # checkpoints
        (paced(0.05, every=100, extra_s=2, stack=at(11)[-1]), lambda step: step, 0.07),  # waits that are no pause
        (paced(0.05), lambda step: step % 47, 0.05),  # epochs
        (paced(0.05), lambda step: step + 10**6 * (step > 400), 0.05),  # a resumed run
    ],
)
def test_the_step_time_is_the_time_in_steps_over_their_number(step, shown, step_s):
    (job,) = account(Watch(step, 44).run(44, shown=shown)).result().jobs
    assert (job.steps_counted, job.step_s, job.step_periods) == (True, pytest.approx(step_s, rel=0.04), ())
    assert job.progress.restarted == (shown(47) == 0)


def test_a_bar_that_came_before_the_training_does_not_time_it():
    watch = Watch(changing(paced(0.01), 8, paced(0.2)), 30)
    looks = watch.run(8, replace(FOUND, source="tqdm", counter="bar", unit="unknown")) + watch.run(22)
    (job,) = account(looks).result().jobs
    assert (job.step_s, job.step_unit, job.progress.source) == (pytest.approx(0.2, rel=0.01), "optimizer", "loop")


def test_a_change_below_five_percent_is_seen_if_it_is_above_the_noise():
    found = compared(run(0.05), run(0.0515, seed=1))
    assert (found.changes[0].significant, found.changes[0].change_pct) == (True, pytest.approx(3, abs=0.5))
    assert f"A step takes {found.changes[0].change_pct}% longer" in found.summary
    noisy = compared(run(0.05, jitter=0.6), run(0.0515, seed=1, jitter=0.6))
    assert not noisy.significant
    assert "within the noise of" in noisy.summary


@pytest.mark.parametrize("step_s", [0.02, 0.4])
def test_the_same_job_again_is_no_change(step_s):
    assert not any(compared(run(step_s), run(step_s, seed)).significant for seed in (1, 2, 3))


def test_with_another_batch_samples_a_second_are_compared_and_known_settings_are_listed():
    before = run(0.05, batch_size=32, gradient_accumulation=1, num_workers=0)
    found = compared(before, run(0.08, seed=1, batch_size=64, gradient_accumulation=1, pin_memory=True))
    assert found.summary.startswith("A process trains on 25% more samples: ")
    assert found.settings == (SettingChange(name="batch_size", before=32, after=64),)
    assert "Settings that differ: batch_size (32 in A, 64 in B)." in text(draw_comparison(found, ("a", "b"), 110))
    assert "not the same work" in " ".join(compared(before, run(0.08, seed=1, batch_size=64)).notes)


@pytest.mark.parametrize(("unit", "compared_kinds"), [("microbatch", ["throughput"]), ("unknown", [])])
def test_steps_of_different_units_are_not_compared(unit, compared_kinds):
    settings = {"batch_size": 8, "gradient_accumulation": 4}
    found = compared(run(0.2, **settings), run(0.05, unit=unit, **settings))
    speeds = [each.kind for each in found.changes if each.kind in ("step", "throughput") and each.change is not None]
    assert (speeds, found.significant, found.uncompared[0]) == (compared_kinds, False, "step")


@pytest.mark.parametrize("loss", [1e35, -3.5, 1.7e308, 5e-324])
def test_a_jobs_own_numbers_are_kept_at_any_size(tmp_path, loss):
    figures = {"loss": loss, "loss_finite": True, "gradient_norm": 1e35, "learning_rate": 1e-120, "eta_s": 9e21}
    progress = Progress(step=3, total_steps=sys.maxsize, source="loop", **figures)
    written = rounds([made.process(1, progress=progress, settings={"save_steps": 10**30, "precision": "bf16"})] * 3)
    snapshots, losses = read(record(tmp_path / "run", [each for (each,) in written]))
    assert ([each.processes for each in snapshots], losses) == ([each.processes for (each,) in written], [])
    whole = made_rounds.account([*zip(snapshots)])
    assert all(f"Loss {loss:.4g}." in said for said in (why_text(whole.result()), render_report(whole)))
