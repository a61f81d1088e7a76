from datetime import timedelta

import pytest
from msgspec.structs import replace

from mltop.model.history import History
from mltop.model.job_progress import job_progress
from mltop.model.step_time import median_step_s, step_time
from mltop.outputs.text.once import draw_once
from mltop.views.lines import text_of, width_of
from mltop.views.progress import job_parts, join_parts, progress_parts, progress_text
from tests.outputs.made import NOW, rank, snapshot, training

EVERYTHING = {"step": 12480, "total_steps": 50000, "epoch": 2, "eta_s": 15383, "samples_per_s": 19.5, "loss": 1.83}
EVERYTHING |= {"learning_rate": 2e-5, "gradient_norm": 0.4}


def sparkline_of(losses):
    """Return the sparkline of these losses, where `False` is one that is not finite."""
    history = History()
    for second, loss in enumerate(losses):
        process = training(0, loss=None, loss_finite=False) if loss is False else training(0, loss=loss)
        history.add(snapshot(time=NOW + timedelta(seconds=second), processes=(process,)))
    return text_of(list(progress_parts([process], history).values())[-1]).lstrip()


def test_the_summary_keeps_what_matters_most_at_each_width():
    parts = job_parts([replace(training(0, step_s=0.41, **EVERYTHING), command=("python", "/a/train.py"))])
    assert text_of(join_parts(parts, 30)) == "step 12,480/50,000  loss 1.83"
    assert text_of(join_parts(parts, 74)) == "train.py  step 12,480/50,000  410 ms/step  ends in ~4h16m  loss 1.83"
    assert all(width_of(join_parts(parts, width)) <= width for width in range(18, 160))


@pytest.mark.parametrize(
    ("known", "text"),
    [
        ({"step": 0}, "step 0"),
        ({"step": 999, "total_steps": 1000}, "step 999/1,000, 99%"),
        ({"total_steps": 10}, ""),
        ({"epoch": 0}, "epoch 0"),
        ({"eta_s": 3319}, "ends in ~55m"),
        ({"loss": 0.0}, "loss 0"),
        ({"loss": -0.00123}, "loss -0.00123"),
        ({"loss": 3e30}, "loss 3.00e+30"),
        ({"loss_finite": False}, "loss NaN/inf"),
        ({"gradient_norm_finite": False}, "grad norm NaN/inf"),
        ({"step": 5, "unchanged_s": 40}, "step 5, unchanged for 40s"),
        ({"step": 5, "unchanged_s": 40, "step_s": 30}, "step 5, 30.0 s/step"),
    ],
)
def test_each_figure_stands_alone(known, text):
    assert progress_text([training(0, **known)]) == text


def test_a_job_takes_its_total_from_the_rank_that_knows_it_and_a_nan_from_any():
    ranks = [rank(0), training(1, step=7, loss=1.0), training(2, step=8, total_steps=20, loss=2.0)]
    progress = job_progress(ranks)
    assert (progress.step, progress.total_steps, progress.loss) == (8, 20, 1.5)
    progress = job_progress([*ranks, training(3, loss_finite=False)])
    assert (progress.loss, progress.loss_finite) == (None, False)


def test_only_a_step_time_from_the_counter_goes_unmarked():
    counted = training(0, step=1, step_s=0.00512)
    guessed = replace(counted, profile=replace(counted.profile, step_source="sequence", step_s=0.006))
    assert step_time(median_step_s([counted, counted, guessed])) == "5.12 ms"
    assert step_time(median_step_s([guessed])) == "~6 ms"
    assert step_time(median_step_s([replace(counted, progress=None)])) == "~5 ms"


def test_the_sparkline_of_a_loss():
    assert sparkline_of([1.84, 1.83, 1.82, 1.81]) == "▄▄▄▄"
    assert sparkline_of([7, None, 4, False, 2]) == "▇ ▄!▂"
    assert sparkline_of([-1, -4, -7]) == "▆▃▁"
    assert sparkline_of([2] * 100 + [False] + [1] * 19) == "▇▇▇▇▇▇▇▇▇▇!▄"


def test_text_output_gives_the_reason_in_place_of_progress():
    process = rank(0, progress_detail="Python 3.8 is unknown.")
    lines = [text_of(line) for line in draw_once(snapshot(processes=(process,)), 80, attached=False)]
    assert "  Progress is unknown. Python 3.8 is unknown." in lines
