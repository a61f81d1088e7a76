import csv
import io
import json
from datetime import timedelta

import pytest
from msgspec.structs import replace

from mltop.outputs.export.metrics_csv import write_csv
from mltop.outputs.export.speedscope import write_speedscope
from mltop.outputs.export.trace import write_chrome
from tests.made_rounds import HOSTS, at, down, during, late, node, rounds, with_finding


def trace(written):
    """Its spans and counters by the name of their group, those names in order, and its notes."""
    file = io.BytesIO()
    notes = write_chrome(written, file.write)
    events = json.loads(file.getvalue())["traceEvents"]
    names = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    places = {each["pid"]: each["args"]["sort_index"] for each in events if each["name"] == "process_sort_index"}
    groups = {names[pid]: [each for each in events if each["pid"] == pid] for pid in sorted(names, key=places.get)}
    return groups, notes


def spans(events, category):
    found = (each for each in events if each.get("cat", "").startswith(category))
    return [(round(each["ts"] / 1e6 - at(0).timestamp(), 3), round(each["dur"] / 1e6, 3)) for each in found]


def shifted(seconds, first=0):
    return lambda each, second: replace(each, time=each.time + timedelta(seconds=seconds * (second >= first)))


def test_a_trace_has_all_ranks_on_one_axis_and_each_hosts_counters():
    def server(_, second):
        return node("n1", second, 0, role="ps")

    def slow(snapshot, second):
        return with_finding(shifted(-0.25)(snapshot, second))

    groups, notes = trace(rounds(4, n1=server, n2=slow, n3=during([1, 2], late)))
    assert list(groups) == ["n[1-3]", "rank 1 on n2, PID 100", "rank 2 on n3, PID 100", "ps 0 on n1", *HOSTS]
    ranks = [spans(events, "phase") for events in list(groups.values())[1:4]]
    assert (ranks, notes) == ([[(-1.25, 4)], [(-1, 1), (2, 1)], [(-1, 4)]], [])
    assert [sum(each["name"] == "GPU 0 util_pct" for each in groups[name]) for name in HOSTS] == [4, 4, 2]
    assert [spans(groups[name], "transport") for name in HOSTS] == [[], [], [(0, 2)]]
    assert [each["args"]["summary"] for each in groups["n[1-3]"] if each.get("cat")] == ["n2: It is straggler."]


def test_all_hosts_are_moved_on_when_the_clock_goes_back_and_none_when_only_one_does():
    groups, notes = trace(rounds(4, **dict.fromkeys(HOSTS, shifted(-60, first=2))))
    assert ([spans(events, "phase") for events in list(groups.values())[1:4]], len(notes)) == ([[(-1, 4)]] * 3, 1)
    groups, notes = trace(rounds(4, n2=shifted(-1.5, first=2)))
    assert (spans(groups["rank 0 on n1"], "phase"), notes) == ([(-1, 4)], [])


def test_a_profile_for_each_rank_names_its_host():
    file = io.BytesIO()
    write_speedscope(rounds(4, n3=during([0], down)), file.write, io.BytesIO())
    found = [(each["name"], each["endValue"] / 1e6) for each in json.loads(file.getvalue())["profiles"]]
    assert found == [
        (f"rank {rank} on n{rank + 1}, PID 100, MainThread (sampled)", seconds)
        for rank, seconds in enumerate((4, 4, 3))
    ]


@pytest.mark.parametrize(("change", "state"), [(late, "stalled"), (down, "failed")])
def test_the_table_has_only_the_state_of_a_host_that_was_not_reached(change, state):
    file = io.BytesIO()
    write_csv(rounds(2, ("=n1", "n2"), n2=during([1], change)), file.write)
    rows = [row for row in csv.DictReader(file.getvalue().decode().splitlines()) if row["round"] == "2"]
    assert [(row["host"], row["record"], row["state"], row["cpu_pct"]) for row in rows if row["record"] != "gpu"] == [
        ("'=n1", "host", "ok", "50"),
        ("'=n1", "process", "", ""),
        ("n2", "host", state, ""),
    ]
