import asyncio
import threading

from mltop.feeds.poller import STALLED_AFTER_S, Poller
from mltop.model.readings import SourceError


async def test_a_late_source_keeps_its_last_reading_is_left_alone_and_recovers():
    poller, release, calls = Poller("slow"), threading.Event(), []

    def hang():
        calls.append(1)
        release.wait()
        return "new"

    assert await poller.poll(lambda: "old", 30) == "old"
    assert await poller.poll(hang, 0.01) == "old"
    await asyncio.sleep(STALLED_AFTER_S + 0.1)
    assert await poller.poll(hang, 30) == "old"
    assert (poller.status().state, calls) == ("stalled", [1])
    assert poller.status().age_s > STALLED_AFTER_S

    release.set()
    while poller.latest == "old":
        await asyncio.sleep(0.01)
    assert (poller.latest, poller.status().state) == ("new", "ok")
    poller.close()


async def test_a_cancellation_that_comes_together_with_the_reading_is_not_lost():
    for turns in range(5):
        poller = Poller("source")
        polling = asyncio.create_task(poller.poll(lambda: "read", 30))
        while not poller.latest:
            await asyncio.sleep(0)
        for _ in range(turns):
            await asyncio.sleep(0)
        cancelled = polling.cancel()
        await asyncio.wait([polling])
        assert polling.cancelled() == cancelled
        poller.close()


async def test_a_failure_is_a_state_and_not_an_exception():
    def refuse():
        raise SourceError("denied", "No. Ask.")

    poller = Poller("source")
    await poller.poll(lambda: 1, 30)
    assert await poller.poll(refuse, 30) is None
    assert (poller.status().state, poller.status().detail) == ("denied", "No. Ask.")
    assert await poller.poll(lambda: 1 / 0, 30) is None
    assert poller.status().state == "failed"
    assert "ZeroDivisionError" in poller.status().detail
    poller.close()
