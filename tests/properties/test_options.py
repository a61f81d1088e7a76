"""Times, sizes and other values on the command line."""

import contextlib
from datetime import datetime, timedelta, timezone
from urllib.parse import urlsplit

import click
from hypothesis import example, given
from hypothesis import strategies as st

from mltop.cli.record import record
from mltop.cli.times import parse_time
from mltop.collectors.dcgm import normalize_url
from tests.properties.generators import any_case, pieces

START = datetime(2026, 1, 15, 12, tzinfo=timezone.utc)
END = START + timedelta(hours=20)
UNITS = {"": 1, "b": 1, "k": 10**3, "MB": 10**6, "g": 10**9, "TB": 10**12, "KiB": 2**10, "Mi": 2**20, "GiB": 2**30}
VALUED = [
    "--max-size",
    "--pid",
    "--user",
    "--gpu",
    "--slurm",
    "--via",
    "--dcgm",
    "--interval",
    "--duration",
    "--sample-budget",
]


def moment(text):
    return parse_time(text).within(START, END)


def parsed(*arguments):
    """Nothing runs."""
    return record.make_context("record", ["-o", "out", *arguments]).params


@given(st.lists(st.integers(0, 999), min_size=4, max_size=4).filter(any), st.booleans(), st.booleans(), st.data())
def test_an_offset_is_the_sum_of_its_parts(counts, from_end, spaced, data):
    text = (" " * spaced).join(f"{count}{unit}" for count, unit in zip(counts, "dhms", strict=True) if count)
    length = timedelta(**dict(zip(("days", "hours", "minutes", "seconds"), counts, strict=True)))
    assert moment(data.draw(any_case("-" * from_end + text))) == (END - length if from_end else START + length)


@given(st.datetimes(datetime(1971, 1, 1), datetime(2999, 1, 1)), st.integers(-48, 56), st.sampled_from("Tt "))
def test_a_date_with_its_zone_is_that_instant(time, quarters, gap):
    time = time.replace(tzinfo=timezone(timedelta(minutes=15 * quarters)))
    assert moment(time.isoformat(gap)) == time


@given(st.integers(0, 20 * 3600))
def test_a_time_of_day_within_the_recording_is_found_across_midnight(seconds):
    time = START + timedelta(seconds=seconds)
    assert moment(f"{time.astimezone():%H:%M:%S}") == time


@given(pieces(*"-+.:dhmstz ٣", "1", "30", "24", "999999999", "2026-01-15", "2999-12-31", "1970-01-01", "23:59", most=6))
def test_any_time_is_refused_or_has_a_place(text):
    with contextlib.suppress(ValueError):
        assert moment(text).tzinfo


@given(st.integers(10**4, 10**6), st.sampled_from(list(UNITS)), st.sampled_from(["", " "]), st.data())
def test_a_size_is_its_number_times_its_unit(count, unit, gap, data):
    size = parsed("--max-size", data.draw(any_case(f"{count}{gap}{unit}")))["max_size"]
    assert abs(size - count * UNITS[unit]) <= size / 2**52


@given(st.lists(st.integers(1, 2**22), min_size=1, max_size=5), st.sampled_from([",", " ", "\n", ", "]))
def test_pids_come_in_any_kind_of_list(pids, gap):
    assert parsed("--pid", gap.join(map(str, pids)))["pids"] == tuple(pids)


@given(
    st.sampled_from(VALUED),
    pieces(*"-+.,_:/[]'\"\\ eM²٣\udcff", "0", "1", "9" * 5000, "nan", "inf", "http://", most=4),
)
@example("--duration", "10")
@example("--duration", "0")
@example("--sample-budget", "inf")
@example("--max-size", "0")
def test_any_value_is_a_usage_error_or_in_range(option, value):
    with contextlib.suppress(click.UsageError):
        found = parsed(f"{option}={value}")
        assert 0.1 <= found["interval_s"] <= 3600
        amounts = [found[name] for name in ("max_size", "duration_s", "budget_pct")]
        assert all(0 < each < float("inf") for each in amounts if each is not None)


@given(
    pieces(
        *":/@?#.[]%é", "http://", "https://", "localhost", "[::1]", ":9400", ":0", "/metrics", "ada:hunter2@", most=6
    )
)
def test_an_exporters_address_is_complete_and_stable_or_refused_without_its_password(text):
    try:
        url = normalize_url(text)
    except ValueError as error:
        assert "hunter2" not in str(error)
    else:
        assert normalize_url(url) == url
        assert urlsplit(url).hostname and urlsplit(url).path.strip("/")
