import pytest

from mltop.analysis.network.nccl.ras import RasHistory
from mltop.collectors.nccl.ras_report import parse_report
from mltop.model.codec import encode
from mltop.model.readings import SourceError
from tests import needs
from tests.standin.nccl import communicator, report


def after(*replies):
    history = RasHistory()
    return [history.add(parse_report(reply).communicators) for reply in replies][-1]


def capture(name):
    return (needs.captures("nccl") / name).read_bytes()


def members(ras):
    return [[(rank.pid, rank.gpu, rank.state, rank.behind) for rank in each.ranks] for each in ras.communicators]


def test_a_rank_that_is_behind_but_moves_is_not_named():
    reports = [report(communicator([1, 2], counts)) for counts in ([10, 10], [20, 10], [30, 29], [30, 29])]
    assert [after(*reports[:count]).communicators[0].lagging_count for count in (2, 3, 4)] == [0, 0, 1]


@pytest.mark.parametrize(
    ("status", "state"),
    [
        ({"init_state": 7}, "starting"),
        ({"async_error": 7}, "ok"),
        ({"async_error": 6, "abort_flag": True}, "error"),
        ({"finalize_called": True}, "ending"),
    ],
)
def test_states(status, state):
    assert after(report(communicator([1], [0], **status))).communicators[0].ranks[0].state == state


def test_a_large_job_is_cut_down_to_its_ranks_in_trouble_first():
    pids = range(1, 4097)
    small = [communicator(pids[:8], [5] * 7 + [5 - (n >= 470)], name=hex(n)) for n in range(500)]
    world = communicator(pids, [9] * 4095 + [2], missing=range(3000, 3100), name="world")
    ras = after(*[report(*small, world)] * 2)
    ranks = [rank for each in ras.communicators for rank in each.ranks]
    assert (len(ranks), ras.communicator_count) == (256, 501)
    assert (sum(rank.lagging for rank in ranks), sum(rank.state == "missing" for rank in ranks)) == (31, 100)
    assert "256 of 8,096" in ras.detail
    assert len(encode(ras)) < 64 * 1024


def test_a_lagging_rank_is_not_crowded_out_by_missing_ones():
    ras = after(*[report(communicator(range(1, 2001), [9] * 1999 + [2], missing=range(1000)))] * 2)
    (only,) = ras.communicators
    assert (only.missing_count, only.ranks[-1].lagging) == (1000, True)


def test_the_captured_reports():
    assert members(after(capture("ras-2.28.9-healthy.json"))) == [[(8813, 0, "ok", 0), (8814, 1, "ok", 0)]]
    assert members(after(capture("ras-2.28.9-missing-rank.invalid-json"))) == [
        [(10018, 0, "ok", 0), (10017, 1, "missing", None)]
    ]
    assert members(after(capture("ras-docs-status.json"))) == [[(1524344, 0, "ok", 0), (1524345, 1, "missing", None)]]


def test_the_captured_rank_that_is_behind():
    behind = capture("ras-2.28.9-rank-behind.json")
    assert not any(each.lagging_count for each in after(behind).communicators)
    first, *others = after(behind, behind).communicators
    assert [(rank.host, rank.pid, rank.behind) for rank in first.ranks if rank.lagging] == [("10.0.77.184", 10207, 7)]
    assert [(each.size, each.lagging_count) for each in others] == [(4, 0), (2, 0)]


def test_captured_text_and_events_are_no_reports():
    folder = needs.captures("nccl")
    for path in [*folder.glob("ras-*.txt"), folder / "ras-docs-monitor-event.json"]:
        with pytest.raises(SourceError, match="not a JSON status report"):
            parse_report(path.read_bytes())
