"""A capture in a terminal. All GPU figures here are synthetic."""

import os
import re
from pathlib import Path

import pytest
from msgspec.structs import replace
from rich.cells import cell_len

from mltop.analysis.capture.summary import merge_captures
from mltop.outputs.text.capture import draw_capture
from mltop.views.capture.figures import exact_time
from mltop.views.capture.names import short_kernel
from mltop.views.lines import text_of
from mltop.views.palette import Palette
from tests.capture import synthetic
from tests.outputs import captures
from tests.outputs.captures import of, op, point, roofline


def lines_of(capture, width=100):
    return list(map(text_of, draw_capture(capture, width)))


def section(capture, title, width=100):
    lines = [*lines_of(capture, width), ""]
    start = lines.index(title) + 1
    return lines[start : lines.index("", start)]


@pytest.mark.parametrize("name", ["synthetic-ranks-80", "synthetic-ranks-160", "synthetic-ascii-40"])
def test_it_looks_as_recorded(name):
    palette = Palette(None, ascii_only="ascii" in name)
    lines = draw_capture(captures.four_ranks(), int(name.rpartition("-")[2]))
    text = "".join("".join(each.text for each in palette.segments(line)) + "\n" for line in lines)
    golden = Path(__file__).with_name("golden") / f"capture-{name}.txt"
    if os.environ.get("MLTOP_UPDATE_GOLDEN"):
        golden.write_text(text, encoding="utf-8")
    assert text == golden.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["ranks", *captures.extremes()])
def test_at_any_width_lines_fit_and_end_without_blanks(name):
    capture = captures.extremes().get(name) or captures.four_ranks()
    for width in (1, 12, 23, *range(40, 201, 9)):
        lines = lines_of(capture, width)
        assert 0 < len(lines) < 130 or width < 40
        assert [line for line in lines if cell_len(line) > width or line != line.rstrip()] == []


def test_ascii_has_a_stand_in_for_every_sign():
    palette = Palette(None, ascii_only=True)
    drawn = draw_capture(captures.four_ranks(), 80)
    assert "?" not in "".join(each.text for line in drawn for each in palette.segments(line))


def test_figures_are_never_cut_and_small_ones_are_not_zero():
    capture = of(op("big", seconds=98765.0, calls=1_234_567_890), op("small", seconds=2e-7))
    _, big, small = section(capture, "Ops by host time", 60)
    assert big.split() == ["100%", "98765", "s", "1,234,567,890", "big"]
    assert small.split() == ["<0.1%", "<1", "us", "1", "small"]


def test_times_have_three_digits():
    times = [0.0009994, 0.0009996, 0.00667, 0.009996, 0.9996, 1.514, 12.34]
    assert list(map(exact_time, times)) == ["999 us", "1.00 ms", "6.67 ms", "10.0 ms", "1.00 s", "1.51 s", "12.3 s"]


def test_what_is_unknown_is_not_zero():
    compiled = replace(op("fusion", ["k"]), self_s=None)
    _, known, _, unknown, _ = section(of(op("a", ["j"]), compiled), "Ops by device time")
    assert known.split()[3:5] == ["1.00", "ms"] and unknown.split()[3] == "-"
    assert "DEVICE" not in section(of(op("a")), "Ops by host time")[0]
    assert lines_of(of(op("a")))[-1].startswith("FLOPs and MFU are unknown")
    without_peak = " ".join(lines_of(of(op("a"), roofline=roofline(point(), peak=None))))
    assert "The peak is unknown" in without_peak and not re.search(r"MFU [<\d]|OF ROOF", without_peak)


def test_mfu_comes_first_and_says_whose_rate_it_is():
    assert re.fullmatch(r"MFU \d+%, at \d+ TFLOP/s\.", lines_of(captures.one_rank(), 160)[1])
    assert lines_of(captures.four_ranks(), 160)[1].endswith("TFLOP/s per device.")


def test_the_kernels_under_an_op_add_up_to_it():
    rows = section(of(op("aten::mm", "abcdefg")), "Ops by device time")
    assert [re.search(r"[\d.]+ ms", row)[0] for row in rows[1:]] == ["7.00 ms", *["1.00 ms"] * 3, "4.00 ms"]
    assert rows[-1].endswith("└ 4 more kernels")


@pytest.mark.parametrize("width", [40, 60, 80])
def test_long_names_stay_apart(width):
    attention = "aten::_scaled_dot_product_flash_attention_for_cpu"
    kernels = [synthetic.GEMM.format("nt"), synthetic.GEMM.format("nn"), synthetic.GELU, synthetic.GELU_BACKWARD]
    capture = of(op(attention, kernels), op(f"{attention}_backward"))
    assert len(set(section(capture, "Kernels", width))) == 5
    assert len(set(section(capture, "Ops by device time", width))) == 6
    assert section(capture, "Ops by host time", width)[2].endswith("_backward")


def test_a_kernel_loses_its_parameters_and_a_copy_keeps_its_direction():
    assert short_kernel(synthetic.NORM) == "vectorized_layer_norm_kernel<BFloat16, float>"
    assert "<4, GeluCUDAKernelImpl, " in short_kernel(synthetic.GELU)
    assert short_kernel(synthetic.TO_DEVICE) == synthetic.TO_DEVICE


def test_of_many_ranks_the_odd_one_is_shown():
    ranks = [replace(captures.rank(0, 1.3 if number == 57 else 1.0), rank=number) for number in range(64)]
    for title in ("Processes", "Device time"):
        rows = section(merge_captures(ranks), title)
        assert "57" in [row.split()[0] for row in rows]
        assert rows[-1].startswith("and 48 more typical")


def test_traces_without_ranks_are_told_apart_by_their_files():
    files = [replace(captures.rank(), rank=None, pid=None, trace=f"/{'long/' * 20}run-{n}.json") for n in (1, 2)]
    for title in ("Processes", "Device time"):
        _, first, second, *_ = section(merge_captures(files), title, 60)
        assert "1.json" in first and "2.json" in second


def test_points_and_the_roof_stand_where_the_scales_say():
    on_the_slope = point(flops=10**12, moved_bytes=10**10, time_s=0.01)
    lines = lines_of(of(op("a"), roofline=roofline(on_the_slope, point(flops=10**10, moved_bytes=10**7, time_s=0.001))))
    rows = {line.partition("│")[0].strip(): line for line in lines if "│" in line}
    ticks = next(line for line in lines if "FLOP/byte" in line)
    assert rows["100 TFLOP/s"].index("A") == ticks.index("100")
    assert rows["10 TFLOP/s"].index("B") == ticks.index("1,000") + 2
    assert rows["1 PFLOP/s"].index("─") == pytest.approx(ticks.index("1,000") + 2, abs=1)
    assert re.search(r"^A .* 100 TFLOP/s +100% ", "\n".join(lines), re.MULTILINE)


def test_a_point_of_another_type_is_not_held_against_the_roof():
    lines = lines_of(of(op("a"), roofline=roofline(point(), point(dtype="float32"))))
    assert ["%" in line for line in lines if re.match("[AB] ", line)] == [True, False]


def test_names_cannot_steer_the_terminal():
    name = "a\x1b[2J\n\u202eb"
    capture = of(op(name, [name]), roofline=roofline(point(name, shapes=name)), device=name, detail=name)
    assert "".join(lines_of(capture)).isprintable()


def test_a_remedy_names_its_host_where_that_is_not_this_machine():
    capture = merge_captures([replace(captures.HUNG, host="node7", pid=41, rank=None)])
    assert text_of(draw_capture(capture, 100, remote=True)[0]).startswith("! node7 PID 41: ")
    assert text_of(draw_capture(capture, 100)[0]).startswith("! PID 41: ")
