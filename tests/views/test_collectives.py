import pytest
from msgspec.structs import replace

from mltop.model.process import Process
from mltop.model.process_group import CollectiveCall, CollectiveColumn, CollectiveRate, Hang, ProcessGroup
from mltop.views.collective_table import collective_lines
from mltop.views.hang_table import hang_lines
from mltop.views.lines import text_of, width_of
from tests.recordings import START

REDUCE = CollectiveRate(name="all_reduce", elements=256, size_bytes=1024, per_s=2, site="/job/train.py:7")


def group(members, description="mesh_tp", collectives=(REDUCE,), **fields):
    named = {"id": f"nccl:{members}", "name": "5", "description": description, "backend": "nccl"}
    return ProcessGroup(**named, rank_ranges=members, collectives=collectives, **fields)


def rank(*groups, **fields):
    return Process(pid=1, start_time=START, **{"groups": groups} | fields)


def texts(lines):
    return [" ".join(text_of(line).split()) for line in lines]


def test_a_group_is_shown_once_with_the_collectives_of_all_its_members():
    send = CollectiveRate(name="send", peer=1, size_bytes=8, per_s=1)
    ranks = rank(group("0-1", collectives=(REDUCE, send))), rank(group("0-1", collectives=(replace(REDUCE, per_s=4),)))
    assert texts(collective_lines(ranks, 76))[1:] == [
        "mesh_tp 0-1 all_reduce 1.0 KiB 3 train.py:7",
        "send to rank 1 8 B 1",
    ]


def test_64_like_groups_share_a_row_and_one_that_waits_comes_first():
    groups = [group(f"{2 * at}-{2 * at + 1}", waiting_s=40 if at == 9 else 0.1) for at in range(64)]
    lines = collective_lines([rank(each) for each in groups], 76)
    _, waiting, others, *members = texts(lines)
    assert waiting.startswith("mesh_tp 18-19 40s all_reduce") and others.startswith("mesh_tp ×63 see below all_reduce")
    assert " ".join(members).endswith(" | ".join(each.rank_ranges for each in groups if each is not groups[9]))
    assert len(lines) < 16 and max(map(width_of, lines)) <= 76


def test_unknown_groups_say_why_and_are_not_taken_for_none():
    unread = rank(groups_detail="Its recorder is off.")
    assert texts(collective_lines([replace(unread, groups=None)], 76)) == ["Its recorder is off."]
    assert texts(collective_lines([rank(group("0-1")), replace(unread, groups=None)], 76))[-1] == "Its recorder is off."
    assert "shows no collective" in texts(collective_lines([rank()], 76))[0]


def call(number, name="all_reduce", **fields):
    return CollectiveCall(name=name, elements=4, group="g", group_label="default", number=number, **fields)


def hang(*columns, **fields):
    listed = tuple(CollectiveColumn(rank_ranges=ranks, calls=calls) for ranks, *calls in columns)
    return Hang(**{"cause": "absent", "group": "0", "number": 2, "columns": listed, "first_difference": 1} | fields)


def test_the_first_difference_and_what_is_pending_show_without_colour():
    waiting = call(2, pending=True, site="/job/train.py:7")
    assert texts(hang_lines(hang(("1", call(1), None), ("0,2-3", call(1), waiting)), 76)) == [
        "Rank 1 │ 3 ranks: 0,2-3",
        "ended default #1 │ ended default #1",
        "all_reduce (4 elements) │ all_reduce (4 elements)",
        "── first difference " + "─" * 45,
        "not issued │ pending default #2 train.py:7",
        "│ all_reduce (4 elements)",
    ]


@pytest.mark.parametrize("width", [20, 36, 76, 196])
def test_no_column_and_no_word_is_lost_in_any_width(width):
    columns = [
        (str(at), call(1), call(2, f"op{at}", pending=True, site=f"語.py:{at}", dtype="int8")) for at in range(6)
    ]
    lines = hang_lines(hang(*columns, cause="dtype"), width)
    words = " ".join(texts(lines)).split()
    assert all({f"op{at}", f"語.py:{at}"} <= set(words) for at in range(6)) and words.count("int8") == 6
    assert max(map(width_of, lines)) <= width
