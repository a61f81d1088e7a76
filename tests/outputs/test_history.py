from mltop.model.history import MOST_PROCESS_ENTRIES, MOST_SNAPSHOTS, History
from tests.outputs.made import process, snapshot


def filled(count, **fields):
    history = History()
    for number in range(count):
        history.add(snapshot(interval_s=number, **fields))
    return history


def test_a_series_ends_with_the_newest_and_time_before_the_start_is_a_gap():
    assert filled(2).series(lambda each: each.interval_s, 4) == [None, None, 0, 1]
    assert filled(9).until(5).series(lambda each: each.interval_s, 2) == [3, 4]


def test_history_is_bounded_and_shorter_on_a_crowded_host():
    assert len(filled(MOST_SNAPSHOTS + 5).snapshots) == MOST_SNAPSHOTS
    assert len(filled(50, processes=(process(1),) * (MOST_PROCESS_ENTRIES // 20)).snapshots) == 20
