import asyncio
import time

import pytest

from mltop.feeds.ticks import TickingFeed
from tests.golden.harness import simulated_clock


class Timed(TickingFeed):
    """Each round holds the time of its tick, and whether that was the last."""

    def __init__(self, second_tick_s, *, simulates_time):
        super().__init__(1)
        self._takes_s, self._simulates_time = iter([0, second_tick_s]), simulates_time

    async def _begin(self):
        return []

    async def _tick(self, *, last):
        began = time.monotonic()
        await asyncio.sleep(next(self._takes_s, 0))
        return began, last

    async def measure(self, duration_s):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("second_tick_s", "simulates_time", "times"),
    [
        pytest.param(0.25, False, [1, 2, 3, 4, 5], id="a short delay keeps the schedule"),
        pytest.param(2, False, [1, 2, 4.5], id="ticks do not bunch up after a long one"),
        pytest.param(2, True, [1, 2, 4.5, 5.5, 6.5], id="simulated time loses no tick"),
    ],
)
async def test_the_ticks_of_five_seconds(second_tick_s, simulates_time, times):
    with simulated_clock():
        rounds = [each async for each in Timed(second_tick_s, simulates_time=simulates_time).rounds(5)]
    assert rounds == [(at, at == times[-1]) for at in times]
