"""The ranks' last collectives, from the demo's scene in which rank 3 calls another one."""

import pytest
from msgspec.structs import replace

from tests.recordings import played
from tests.tui.mutations import draw_exactly
from tests.tui.scripted import SLOW_RANK, using
from tests.tui.test_sizes import SIZES, TOO_SMALL


@pytest.fixture
def hung():
    return played("mismatch", 1)[0]


def with_finding(snapshot, **changes):
    return [replace(snapshot, findings=(replace(snapshot.findings[0], **changes),))]


async def test_enter_shows_the_calls_side_by_side_and_then_the_odd_rank(hung):
    async with using(80, 14, [hung], ascii_only=True) as user:
        await user.press("F", "enter")
        rule = user.place("-- first difference --")[1]
        assert user.place("7 ranks: 0-2,4-7")[1] < rule and user.text.isascii()
        odd, others = (" ".join(line.split("|")[side] for line in user.lines[rule + 1 : rule + 4]) for side in (1, 2))
        assert all(each in odd for each in ("pending default #", "train.py:99", "all_gather (1 element)"))
        assert all(each in others for each in ("pending default #", "train.py:144", "all_reduce (1 element)"))
        await user.press("enter")
        assert f"> {SLOW_RANK}" in user.lines[0]


async def test_it_needs_no_process_and_outlasts_its_finding(hung):
    async with using(snapshots=with_finding(replace(hung, processes=(), jobs=()), pids=(), gpus=())) as user:
        await user.press("F", "enter", "enter")
        assert "first difference" in user.text and "no longer listed" in user.text
        await user.next_second(findings=())
        assert "first difference" in user.text and "not at this moment" in user.text


async def test_foreign_text_stays_text_in_every_size(hung):
    hang, text = hung.findings[0].hang, "[/b]\x1b[2J語\n" * 9
    fields = dict.fromkeys(("name", "group_label", "site", "issuer"), text)
    calls = tuple(replace(each, **fields) for each in hang.columns[0].calls)
    columns = tuple(replace(hang.columns[0], rank_ranges=text, calls=calls[at:]) for at in range(7))
    async with using(snapshots=with_finding(hung, hang=replace(hang, columns=columns))) as user:
        await user.press("F", "enter")
        assert "[/b]" in user.text
        for size in TOO_SMALL + SIZES:
            draw_exactly(user.app.screen, *size)
