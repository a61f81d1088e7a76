from hypothesis import given
from hypothesis import strategies as st

from mltop.model import history
from mltop.model.snapshot import Host
from tests.outputs import made


def cpu_pct(snapshot):
    return snapshot.host.cpu_pct


@given(st.lists(st.tuples(st.none() | st.integers(0, 100), st.sampled_from([0, 3, 8])), max_size=30))
def test_a_named_series_has_the_values_of_one_that_is_worked_out_anew(ticks):
    past = history.History()
    for pct, count in ticks:
        past.add(made.snapshot(host=Host(name="here", cpu_pct=pct)))
        if len(past.snapshots) > 6:
            past.snapshots.popleft()
        for _ in range(2):
            assert past.series(cpu_pct, count, "cpu") == past.series(cpu_pct, count)
