import gc

import pytest
from textual.strip import Strip

from tests.outputs import made
from tests.tui.scripted import using


def count_lines_in_memory():
    gc.collect()
    return sum(type(each) is Strip for each in gc.get_objects())


@pytest.mark.slow
async def test_a_closed_screen_leaves_none_of_its_lines_in_memory():
    counts = []
    async with using(80, 24, [made.snapshot(processes=(made.process(1),))]) as user:
        for _ in range(3):
            await user.see("never the job", "question_mark")
            await user.see("Processes", "escape")
            await user.press()
            counts.append(count_lines_in_memory())
    assert counts[-1] - counts[0] < 24
