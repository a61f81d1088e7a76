from hypothesis import given
from hypothesis import strategies as st

from mltop.analysis.rates import Count, Rates, RowRates
from mltop.model.arithmetic import mean, total


def test_a_rate_uses_the_sources_own_read_times():
    rates = Rates()
    assert rates.update({"a": Count(100, 1.0)}) == {"a": None}
    assert rates.update({"a": Count(150, 1.25)}) == {"a": 200}
    assert rates.update({"a": Count(150, 1.25), "b": Count(9, 2)}) == {"a": 200, "b": None}, "a was not read again"


@given(st.lists(st.tuples(st.none() | st.integers(0, 2**64), st.floats(0, 1e6))))
def test_no_sequence_of_counts_gives_a_negative_rate(counts):
    rates = Rates()
    assert all((rates.update({"a": Count(*count)})["a"] or 0) >= 0 for count in counts)


@given(st.lists(st.tuples(st.none() | st.integers(0, 1000), st.integers(0, 5)), max_size=20))
def test_counters_in_a_row_have_the_rates_that_each_has_alone(counts):
    alone, together, totals = Rates(), RowRates(), {}
    for counted, read_at in counts:
        counted = totals.setdefault(read_at, counted)  # one read has one result
        together.begin_tick()
        assert together.follow("a", read_at, (counted, None)) == (
            alone.update({"a": Count(counted, read_at)})["a"],
            None,
        )


def test_unknown_is_not_zero():
    assert (total([None]), mean([]), total([None, 0]), mean([None, 4])) == (None, None, 0, 4)
