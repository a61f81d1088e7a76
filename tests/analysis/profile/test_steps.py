import pytest

from mltop.analysis.profile.steps.history import MAX_INTERVALS, StackHistory
from mltop.model.readings import Span
from tests.analysis.profile.simulated_loops import (
    BACKWARD,
    CALL,
    LAYOUTS,
    SAVE,
    Job,
    aperiodic,
    at,
    changing,
    eager,
    hung,
    layers,
    steady,
    watch,
)


def near(step_s):
    return pytest.approx(step_s, rel=0.1)


@pytest.mark.parametrize("step_s", [0.6, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_step_is_found_at_100_hz(layout, step_s):
    job = Job(steady(LAYOUTS[layout], step_s, jitter=0.05), 30)
    found = watch(job, 30, 100, window_s=30)
    assert (found.step_s, found.step_source) == (near(job.median_s(0, 30)), "sequence")
    assert found.steps_per_s == pytest.approx(1 / found.step_s, rel=0.002)


@pytest.mark.parametrize("step_s", [0.05, 0.2, 0.5, 2])
def test_few_samples_give_the_step_or_none_but_never_a_multiple(step_s):
    assert watch(Job(steady(eager, step_s), 48), 48, 6).step_s == (near(2) if step_s == 2 else None)


def test_code_that_no_rule_knows_has_no_step():
    unknown = steady(lambda _: [(at(11), 0.15), *layers(0.75, name="work"), (at(15), 0.1)], 0.5)
    assert watch(Job(unknown, 10), 10, 100).step_s is None


@pytest.mark.parametrize(
    ("layout", "unit"), [("eager", "optimizer"), ("accumulating", "microbatch"), ("inference", "unknown")]
)
def test_gradient_accumulation_sets_the_unit(layout, unit):
    assert watch(Job(steady(LAYOUTS[layout], 0.4), 15), 15, 100).step_unit == unit


@pytest.mark.parametrize("rate_hz", [6, 100])
@pytest.mark.parametrize("layout", ["eager", "inference"])
def test_an_aperiodic_process_has_no_step(layout, rate_hz):
    jobs = [Job(aperiodic(LAYOUTS[layout], step_s), 20) for step_s in (0.1, 0.3, 1)]
    assert [watch(job, 20, rate_hz).step_s for job in jobs] == [None] * 3


@pytest.mark.parametrize("layout", ["eager", "inference"])
def test_layers_are_not_steps_when_a_step_outlasts_the_watch(layout):
    assert watch(Job(steady(LAYOUTS[layout], 8), 6), 6, 100).step_s is None


def test_what_runs_every_twentieth_step_is_not_the_step():
    job = Job(steady(lambda number: [*layers(1, CALL), (at(18), number % 20 == 0)], 0.1), 30)
    assert watch(job, 30, 100).step_s is None


def test_checkpoints_do_not_count():
    job = Job(steady(lambda number: [*eager(number), (at(16, SAVE), 8 * (number % 10 == 0))], 0.2), 20)
    assert watch(job, 20, 100, window_s=20).step_s == near(0.2)


@pytest.mark.parametrize("stack", [at(13, BACKWARD), at(15), at(16, SAVE), at(40)])
def test_the_step_goes_when_the_job_hangs(stack):
    found = watch(Job(changing(steady(eager, 0.3), 10, hung(stack)), 25), 25, 100, live=True)
    assert found[9].step_s == near(0.3)
    assert {each.step_s for each in found[23 if SAVE in stack else 15 :]} == {None}


def test_a_change_of_pace_is_followed():
    found = watch(Job(changing(steady(eager, 0.2), 15, steady(eager, 0.7)), 30), 30, 100, live=True)
    assert (found[14].step_s, found[-1].step_s) == (near(0.2), near(0.7))


def test_layers_are_not_steps_in_a_loop_that_only_calls_the_model():
    assert watch(Job(steady(lambda _: layers(1, CALL), 2), 10), 10, 100).step_s is None


def test_the_trail_is_bounded():
    history = StackHistory()
    history.add([Span(number, number + 1, at(number)) for number in range(2 * MAX_INTERVALS)], 100)
    assert len(history.intervals) == len(history._refs) == MAX_INTERVALS


def test_updates_too_short_to_be_seen_each_time_are_no_accumulation():
    for seed in range(5):
        job = Job(steady(lambda number: eager(number, update=0.01), 0.4), 20, seed)
        assert watch(job, 20, 100).step_unit != "microbatch"


def test_the_rhythm_of_a_loaders_bursts_is_not_taken_for_the_step():
    def bursts(number, now, chance):
        return eager(number, data=0.95 if number % 4 == 0 else 0.002, forward=0.015, backward=0.025, update=0.002)

    found = watch(Job(bursts, 20), 20, 100)
    assert found.step_s is None or found.step_s < 0.4
