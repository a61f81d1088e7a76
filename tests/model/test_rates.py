from hypothesis import given
from hypothesis import strategies as st

from mltop.model.arithmetic import mean, total
from mltop.model.rates import Rates


def tick(rates, **counters):
    """Return the rates of counters that are each given as a total and its read time."""
    rates.begin_tick()
    return {key: rates.update(key, read_at, (count,))[0] for key, (count, read_at) in counters.items()}


def test_a_rate_uses_the_sources_own_read_times():
    rates = Rates()
    assert tick(rates, a=(100, 1.0)) == {"a": None}
    assert tick(rates, a=(150, 1.25)) == {"a": 200}
    assert tick(rates, a=(150, 1.25), b=(9, 2)) == {"a": 200, "b": None}, "a was not read again"


@given(st.lists(st.tuples(st.none() | st.integers(0, 2**64), st.floats(0, 1e6))))
def test_no_sequence_of_counts_gives_a_negative_rate(counts):
    rates = Rates()
    assert all((tick(rates, a=count)["a"] or 0) >= 0 for count in counts)


def test_a_counter_that_is_unknown_or_reset_costs_its_row_no_other_rate():
    rates = Rates()
    rates.update("a", 1, (10, None, 10))
    rates.begin_tick()
    assert rates.update("a", 3, (20, 20, 0)) == (5, None, None)


def test_unknown_is_not_zero():
    assert (total([None]), mean([]), total([None, 0]), mean([None, 4])) == (None, None, 0, 4)
