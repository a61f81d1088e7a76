import pytest

from mltop.collectors.interpreter.search import Found, merge
from mltop.model.readings import JobValues


def found(source, step=None, **values):
    counter = None if step is None else source
    return Found(JobValues(source=source, counter=counter, values=values), counter and (lambda: step))


def test_the_loop_counts_where_the_rules_only_know_settings():
    merged = merge(found("pytorch", batch_size=8), found("loop", 5, total_steps=100))
    assert (merged.values.counter, merged.read_step()) == ("loop", 5)
    assert merged.values.values == {"batch_size": 8, "total_steps": 100}


@pytest.mark.parametrize(
    ("step", "turns", "total"), [(10, 10, 400), (10, 11, 400), (10, 43, 100), (10, 25, None), (0, 0, None)]
)
def test_a_frameworks_counter_gets_the_loops_total_only_if_they_keep_in_step(step, turns, total):
    merged = merge(found("deepspeed", step, gradient_accumulation=4), found("loop", turns, total_steps=400, loss=2.0))
    assert (merged.read_step(), merged.values.values.get("total_steps")) == (step, total)
    assert merged.values.values["loss"] == 2
