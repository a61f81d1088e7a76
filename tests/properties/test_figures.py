"""Rates, sums, and figures as text."""

import re
from fractions import Fraction
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mltop.model import units
from mltop.model.arithmetic import mean, total, whole
from mltop.model.rates import Rates
from tests.model.test_rates import tick

SCALES = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40, "us": 1e-6, "ms": 1e-3, "s": 1}
SCALES |= {f"{prefix}B/s": 1000**power for power, prefix in enumerate(["", *"kMGT"])}
steps = st.tuples(st.integers(0, 2**40), st.integers(1, 10**4))


@given(st.integers(0, 2**64), st.lists(steps, min_size=1, max_size=6))
def test_a_rate_is_growth_over_time_even_for_a_counter_near_its_end(count, growths):
    rates, time = Rates(), 0
    assert tick(rates, tx=(count, time)) == {"tx": None}
    for grown, eighths in growths:
        count, time = count + grown, time + eighths / 8
        expected = {"tx": pytest.approx(float(Fraction(8 * grown, eighths)))}
        assert tick(rates, tx=(count, time)) == expected == tick(rates, tx=(count, time))


@given(st.lists(st.dictionaries(st.sampled_from("ab"), st.none() | st.integers(0, 5)), max_size=8))
def test_a_rate_is_unknown_exactly_after_a_gap_or_a_reset(ticks):
    rates = Rates()
    for time, (before, now) in enumerate(pairwise([{}, *ticks])):
        known = {key for key in now if None not in (before.get(key), now[key]) and now[key] >= before[key]}
        found = tick(rates, **{key: (count, time) for key, count in now.items()})
        assert found == {key: now[key] - before[key] if key in known else None for key in now}


@given(st.lists(st.none() | st.integers(0, 10**12), max_size=5))
def test_an_unknown_never_counts_as_zero(values):
    known = [each for each in values if each is not None]
    assert total(values) == (sum(known) if known else None)
    assert whole(values) == (total(values) if known == values else None)
    assert min(known) <= mean(values) <= max(known) if known else mean(values) is None


@given(st.sampled_from([(units.size, 1), (units.byte_rate, 1), (units.brief_time, 1e-12)]), st.floats(0, 14.9))
def test_a_figure_has_at_most_three_digits_and_is_right_to_the_last(kind, exponent):
    show, scale = kind
    number, unit = show(value := 10**exponent * scale).split()
    assert len(number.replace(".", "")) <= 3
    assert abs(float(number) - value / SCALES[unit]) <= (0.0501 if "." in number else 0.501)


@given(st.floats(0, 10**8) | st.floats(0, 4000))
def test_a_duration_is_right_to_its_smallest_unit(seconds):
    parts = [
        (float(n), {"d": 86400, "h": 3600, "m": 60, "s": 1}[u])
        for n, u in re.findall(r"([\d.]+)(.)", units.duration(seconds))
    ]
    assert abs(sum(count * unit for count, unit in parts) - seconds) <= parts[-1][1]
    assert all(count < 60 for count, unit in parts if unit < 86400)


@given(st.lists(st.integers(0, 20), min_size=1))
def test_ranges_hold_the_same_numbers_in_the_fewest_runs(numbers):
    runs = [[int(each) for each in run.split("-")] for run in units.ranges(numbers).split(",")]
    assert [number for run in runs for number in range(run[0], run[-1] + 1)] == sorted(set(numbers))
    assert all(later[0] > run[-1] + 1 for run, later in pairwise(runs))
