import pytest

from mltop.model import units
from mltop.views import figures as shown
from mltop.views.lines import text_of


@pytest.mark.parametrize(
    ("form", "texts"),
    [
        (units.size, {0: "0 B", 999: "999 B", 1000: "1.0 KiB", 99.96 * 2**20: "100 MiB", 71.2 * 2**30: "71.2 GiB"}),
        (units.gib, {2**29: "0.5", 999.96 * 2**30: "1000"}),
        (units.byte_rate, {999.4: "999 B/s", 999.6: "1.0 kB/s", 64.2e9: "64.2 GB/s"}),
        (units.bit_rate, {1e8: "100 Mb/s", 2.5e9: "2.5 Gb/s", 4e11: "400 Gb/s"}),
        (units.duration, {-3: "0s", 0.5: "0.5s", 9.99: "10s", 59.6: "1m00s", 11520: "3h12m", 90000: "1d01h"}),
        (units.ranges, {(): "", (3,): "3", (5, 0, 2, 1, 1): "0-2,5"}),
    ],
)
def test_figures_are_rounded_before_their_unit_is_chosen(form, texts):
    assert {value: form(value) for value in texts} == texts


def test_unknown_is_a_dash_and_zero_is_zero():
    assert [text_of(shown.show(value, units.percent)) for value in (None, 0)] == ["-", "0%"]
    pairs = [(None, None), (0, None), (None, 7)]
    assert [text_of(shown.pair(*figures, "{}")) for figures in pairs] == ["-", "0/-", "-/7"]


def test_nouns_agree_with_their_count():
    assert [units.plural(count, "process") for count in (1, 1200)] == ["1 process", "1,200 processes"]
