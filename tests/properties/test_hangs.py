"""Whatever ranks report of their collectives, judging them ends without an error."""

from hypothesis import given
from hypothesis import strategies as st

from mltop.diagnosis.hangs.advice import advise
from mltop.diagnosis.hangs.columns import describe_hang
from mltop.diagnosis.hangs.ranks import unpack_ranks
from mltop.diagnosis.hangs.report import CallReport, Group, Kind, PackedCall, PackedRank
from mltop.diagnosis.hangs.roots import find_fault
from mltop.diagnosis.hangs.words import find_line, summarize
from tests.outputs import made

RANKS = 4
KINDS = tuple(
    Kind(name, elements, "float32", None, None, "/job/train.py:3", None, None)
    for name, elements in (("all_reduce", 1), ("all_reduce", 2), ("barrier", None), ("send", 1), ("recv", 1))
)
kinds, groups, numbers = st.integers(0, len(KINDS) - 1), st.integers(0, 1), st.integers(0, 3)
peers, usuals = st.none() | st.integers(-1, 1), st.none() | st.tuples(kinds, groups)
calls = st.lists(st.builds(PackedCall, kinds, groups, numbers, st.booleans(), peers, usuals, st.booleans()), max_size=4)
members = st.sampled_from(["0-3", "0-3", "0-1", "1,3", "2-9", "", "x"])
states = st.tuples(st.none() | numbers, st.none() | st.floats(0, 1e300))


@given(st.tuples(members, members), st.lists(st.tuples(calls, states, states), min_size=1, max_size=RANKS), numbers)
def test_any_calls_are_judged(ranges, ranks, elsewhere):
    report = CallReport(
        tuple(Group(str(at), str(at), None, each) for at, each in enumerate(ranges)),
        KINDS,
        tuple(tuple(each) for each, _, _ in ranks),
        tuple(PackedRank(at, at, ((0, *one), (1, *other)), None) for at, (_, one, other) in enumerate(ranks)),
    )
    unpacked = unpack_ranks([(report, {at: made.process(at, rank=at) for at in range(RANKS)})])
    fault = find_fault(unpacked, lambda rank: rank.number == elsewhere)
    assert (fault is not None) == any(each.calls.waits for each in unpacked.values())
    if fault:
        assert summarize(fault).endswith(".")
        assert advise(fault).endswith(".")
        assert find_line(fault) in (None, *KINDS)
        assert len({len(column.calls) for column in describe_hang(fault).columns}) == 1
