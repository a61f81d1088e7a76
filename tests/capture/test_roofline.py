"""On synthetic traces."""

import html
import json
import re

import pytest

from mltop.analysis.capture.peaks import peak_of
from mltop.analysis.capture.summary import merge_captures
from mltop.outputs.html.capture import capture_report
from mltop.outputs.text.capture import draw_capture
from mltop.views.lines import text_of
from tests.capture.synthetic import ALL_REDUCE, FILL, H100, SyntheticTrace, summary_of, training_trace

SQUARE = (1000, 1000)


def multiply(trace, at, start, length, device=0, **options):
    """Two GFLOP."""
    op = trace.op("aten::mm", at, 10, SQUARE, SQUARE, **options)
    trace.kernel("gemm", start, length, trace.launch(op, at + 1), device=device)


def one_product(rank=None, device=H100):
    trace = SyntheticTrace(100, rank=rank, devices=(device,))
    multiply(trace, 0, 20, 10)
    return trace


def test_mfu_includes_idle_time_and_uncounted_kernels():
    trace = one_product()
    trace.kernel("gelu", 30, 30)
    trace.kernel(ALL_REDUCE, 60, 20)
    roofline = trace.summary().roofline
    assert (roofline.flops, roofline.flops_per_s, roofline.counted_pct) == (2 * 10**9, 2e13, 25)
    assert (roofline.mfu_pct, roofline.peak_source, roofline.counted_ops) == (2.02, "table", ("aten::mm",))
    assert [(each.dtype, each.moved_bytes, each.time_s) for each in roofline.points] == [("bfloat16", 6 * 10**6, 1e-5)]


def test_a_transformer_has_six_flops_for_each_weight_and_token_and_its_attention():
    tokens, weights, attention = 4 * 4096, 12 * 4096**2, 14 * 4 * 32 * 4096**2 * 128
    assert training_trace(steps=2, layers=3).summary().roofline.flops == 6 * (6 * tokens * weights + attention)


def test_time_in_kernels_whose_ops_were_missed_does_not_lower_mfu():
    trace = SyntheticTrace(100)
    trace.kernel("gemm", 5, 55)
    multiply(trace, 0, 60, 40)
    assert (trace.summary().roofline.window_s, trace.summary().roofline.counted_pct) == (40e-6, 100)


def test_the_time_that_a_profiler_takes_to_start_does_not_lower_mfu():
    trace = SyntheticTrace()
    trace.window(0, 1000, by_hook=False)
    multiply(trace, 900, 910, 30)
    assert trace.summary().roofline.window_s == 40e-6


@pytest.mark.parametrize(("other_us", "mfu"), [(5, "2.0%"), (70, ">2.0%")])
def test_mfu_is_a_lower_bound_wherever_it_is_shown_if_most_kernels_were_not_counted(other_us, mfu):
    ranks = [one_product(rank) for rank in range(2)]
    for trace in ranks:
        trace.kernel("triton_tem_fused_mm", 30, other_us)
    capture = merge_captures(each.summary() for each in ranks)
    text = "\n".join(map(text_of, draw_capture(capture, 200)))
    page = html.unescape(re.sub("<[^>]*>", " ", capture_report(capture)))
    assert re.findall(r"\S*2\.0%", text) == [mfu] * 4  # the headline, both ranks and the roofline
    assert re.findall(r"\S*2\.0%", page) == [mfu] * 4
    assert ("FLOPs are known for only 12% of the busy time" in text.splitlines()[1]) == (other_us == 70)


def test_ops_on_the_cpu_and_ops_whose_kernels_are_still_queued_are_not_counted():
    trace = one_product()
    trace.op("aten::mm", 12, 5, SQUARE, SQUARE)
    queued = trace.op("aten::mm", 20, 8, SQUARE, SQUARE)
    trace.kernel(FILL, 30, 2, trace.launch(queued, 21, name="cudaMemsetAsync"))
    trace.launch(queued, 24)
    roofline = trace.summary().roofline
    assert (roofline.flops, roofline.window_s) == (2 * 10**9, 32e-6)


def test_the_rate_is_for_one_device_and_an_idle_rank_lowers_it():
    trace = SyntheticTrace(100, rank=0, devices=(H100, H100))
    multiply(trace, 0, 20, 10)
    multiply(trace, 20, 40, 10, device=1)
    assert trace.summary().roofline.flops_per_s == 2e13
    assert merge_captures([trace.summary(), SyntheticTrace(200, rank=1).summary()]).roofline.flops_per_s == 1e13


def test_different_or_unknown_devices_have_no_mfu_unless_a_peak_is_given():
    for ranks in ([one_product(0), one_product(1, "NVIDIA L4")], [one_product(device="New GPU")]):
        summaries = [each.summary() for each in ranks]
        assert (merge_captures(summaries).roofline.mfu_pct, merge_captures(summaries).roofline.peak_bytes_per_s) == (
            None,
            None,
        )
        assert (merge_captures(summaries, 80).roofline.mfu_pct, merge_captures(summaries, 80).roofline.peak_source) == (
            25,
            "option",
        )


@pytest.mark.parametrize(
    ("name", "dtype", "units", "flops_per_cycle", "gigahertz"),
    [
        ("Tesla V100-SXM2-32GB", "float16", 80, 1024, 1.53),
        ("Tesla T4", "float16", 40, 1024, 1.59),
        ("NVIDIA A100-SXM4-80GB", "bfloat16", 108, 2048, 1.41),
        ("A100-PCIE-40GB", "float32", 108, 1024, 1.41),
        ("NVIDIA H100 80GB HBM3", "float8", 132, 8192, 1.83),
        ("NVIDIA H100 PCIe", "bfloat16", 114, 4096, 1.62),
        ("NVIDIA GeForce RTX 4090", "bfloat16", 128, 512, 2.52),
        ("NVIDIA GeForce RTX 5090", "float8", 170, 1024, 2.407),
        ("NVIDIA A100-PG509-200", "float32", 108, 1024, 1.41),
        ("NVIDIA PG509-210", "bfloat16", 108, 2048, 1.41),
        ("NVIDIA A800-SXM4-80GB", "bfloat16", 108, 2048, 1.41),
        ("NVIDIA A10G", "bfloat16", 80, 512, 1.71),
        ("NVIDIA RTX 6000 Ada Generation", "bfloat16", 142, 1024, 2.505),
        ("AMD Instinct MI300X VF", "bfloat16", 304, 2048, 2.1),
        ("AMD Instinct MI250X/MI250", "bfloat16", 110, 1024, 1.7),
        ("AMD Instinct MI250X / MI250", "float64", 104, 256, 1.7),
        ("AMD Radeon Graphics", "float16", 104, 1024, 1.7),
    ],
)
def test_a_peak_is_what_the_chips_units_do_at_their_clock(name, dtype, units, flops_per_cycle, gigahertz):
    assert peak_of(name, dtype, units)[0] == pytest.approx(units * flops_per_cycle * gigahertz * 1e9, rel=0.005)


@pytest.mark.parametrize(
    "name",
    [
        None,
        "AMD Instinct MI250X/MI250",
        "NVIDIA H20 MIG 1g.12gb",
        "NVIDIA A10-4Q",
        "NVIDIA A100-SXM4-40GB MIG 1g.5gb",
        "NVIDIA GeForce RTX 4090 Laptop GPU",
    ],
)
def test_a_part_or_a_variant_of_a_gpu_has_no_peak(name):
    assert peak_of(name, "float16") == (None, None)


@pytest.mark.parametrize(
    ("name", "units", "tflops"),
    [
        ("NVIDIA H20", 78, 148),
        ("NVIDIA GB300", 152, 2500),
        ("AMD Radeon Graphics", 104, 181),
        ("AMD Radeon Graphics", 2, None),
        ("AMD Instinct MI300X", 304, 1307.4),
        ("AMD Instinct MI300X", 38, None),
    ],
)
def test_a_traces_device_is_known_by_its_name_and_its_units(name, units, tflops):
    document = one_product(device=name).document()
    document["deviceProperties"][0]["numSms"] = units
    summary = summary_of(json.dumps(document).encode())
    assert merge_captures([summary, summary]).roofline.peak_flops_per_s == (tflops and pytest.approx(tflops * 1e12))


def test_a_type_that_a_gpu_lacks_has_no_peak():
    assert peak_of("Tesla T4", "bfloat16") == (None, 320e9)
