import pytest

from mltop.feeds.cluster.clock import Clock


def clock_after(*trips):
    """Each trip is its start, the time there and back, and how far the other clock is ahead."""
    clock = Clock()
    for start, there_s, back_s, ahead_s in trips:
        clock.add(start, start + there_s + ahead_s, start + there_s + back_s)
    return clock.offset


def test_the_shortest_round_trip_counts():
    assert clock_after((0, 0.4, 0.01, 5), (1, 0.002, 0.002, 5), (2, 0.01, 0.3, 5)) == pytest.approx((5, 0.002))


def test_a_lopsided_trip_does_not_move_a_clock_that_is_right():
    ahead_s, error_s = clock_after((0, 0.03, 0.01, 0))
    assert (ahead_s, error_s) == (0, pytest.approx(0.03))


def test_a_clock_that_was_set_is_measured_anew():
    assert clock_after((0, 0.001, 0.001, 5), (5, 0.01, 0.01, -60)).ahead_s == pytest.approx(-60)


def test_without_a_sensible_answer_it_is_unknown():
    assert clock_after((0, 0.1, 0.1, 1e30), (5, -1, -1, 0)) is None
