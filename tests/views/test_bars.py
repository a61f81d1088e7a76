from hypothesis import given
from hypothesis import strategies as st

from mltop.model.profile import PHASES
from mltop.views.bars import labelled_phase_bar, legend, meter, phase_bar, sparkline
from mltop.views.lines import text_of, width_of
from mltop.views.palette import PHASE_LOOKS


def test_a_meter_stays_within_its_track_and_is_absent_without_a_figure():
    bars = [text_of(meter(value, 100, 4, "")) for value in (None, -5, 0, 50, 250)]
    assert bars == ["", "····", "····", "■■··", "■■■■"]
    assert meter(5, None, 4, "") == meter(5, 0, 4, "") == []


def test_a_sparkline_has_a_fixed_scale_and_tells_zero_from_a_gap():
    assert text_of(sparkline([96, 98, 0, None, 500], 100, "")) == "▇▇▁ ▇"


@given(st.dictionaries(st.sampled_from(list(PHASES)), st.floats(0.01, 100), min_size=1), st.integers(1, 80))
def test_a_phase_bar_fills_its_width_and_each_phase_is_within_a_cell_of_its_share(phases, width):
    bar = text_of(phase_bar(phases, width))
    assert len(bar) == width
    for phase, pct in phases.items():
        assert abs(bar.count(PHASE_LOOKS[phase].letter) - width * pct / sum(phases.values())) <= 1.001


def test_phases_come_in_the_order_of_a_step_and_unknown_ones_last():
    assert text_of(phase_bar({"newer": 25, "backward": 25, "data": 50}, 8)) == "DDDDBB??"


def test_every_phase_has_its_own_letter_and_a_label_that_fits():
    assert len({text_of(phase_bar({phase: 100}, 1)) for phase in PHASES}) == len(PHASES)
    assert max(width_of(labelled_phase_bar({phase: 100}, 24)) for phase in PHASES) <= 24


def test_the_legend_names_only_phases_large_enough_to_see():
    assert text_of(legend([{"sync": 99, "logging": 1}, {"data": 100}], 80)) == "D data S sync"
