"""What dcgm-exporter and nvidia-smi report."""

import contextlib
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mltop.collectors.dcgm import DcgmCollector
from mltop.collectors.nvidia_smi import parse_report, read_nvidia_smi
from mltop.model.readings import SourceError
from tests.properties.generators import costly, damaged, pieces

SERIES = b'DCGM_FI_PROF_SM_ACTIVE{gpu="0",UUID="GPU-0",GPU_I_ID="1"} 0.5\n'
no_figures = st.sampled_from(["N/A", "", "Unknown Error", "[Not Supported]", "-1 W", "9" * 400])


class Exporter(DcgmCollector):
    """Gives a reply without a connection."""

    def __init__(self, reply):
        super().__init__("localhost")
        self._fetch = lambda: reply


@given(
    st.lists(st.floats(0, 1) | st.sampled_from([math.nan, math.inf, -1, 2**47]), max_size=4), pieces(*'a "\\\n,}{=#é')
)
def test_each_gpu_has_its_ratio_as_a_percentage_or_an_unknown_whatever_its_labels(ratios, pod):
    label = json.dumps(pod, ensure_ascii=False)
    lines = (f'DCGM_FI_PROF_DRAM_ACTIVE{{pod={label},UUID="GPU-{at}"}} {each}\n' for at, each in enumerate(ratios))
    *readings, _ = Exporter("".join(lines).encode() + SERIES).read()
    assert [each.activity.dram_active_pct for each in readings] == [
        round(100 * r, 1) if 0 <= r <= 1 else None for r in ratios
    ]
    assert all(each.activity.sm_active_pct is None for each in readings)


@given(damaged(SERIES))
def test_a_damaged_series_costs_only_itself(line):
    readings = Exporter(SERIES.replace(b"GPU-0", b"GPU-kept") + line).read()
    assert (readings[0].uuid, readings[0].activity.sm_active_pct) == ("GPU-kept", 50)
    with contextlib.suppress(SourceError):
        assert all(0 <= (each.activity.sm_active_pct or 0) <= 100 for each in Exporter(line).read())


@costly
@given(st.lists(st.tuples(st.integers(0, 10**6) | no_figures, st.integers(0, 10**5) | no_figures), max_size=4))
def test_the_figures_of_nvidia_smi_are_read_in_our_units_or_unknown(gpus):
    def shown(value, form):
        return form(value) if isinstance(value, int) else value

    document = "".join(
        f"<gpu><uuid>GPU-{at}</uuid><fb_memory_usage><used>{shown(mib, '{} MiB'.format)}</used></fb_memory_usage>"
        f"<power_readings><power_draw>\n {shown(power, lambda each: f'{each / 100} W')}</power_draw>"
        "</power_readings></gpu>"
        for at, (mib, power) in enumerate(gpus)
    )
    report = parse_report(f"<nvidia_smi_log>{document}</nvidia_smi_log>".encode())
    assert [(each["memory_used_bytes"], each["power_w"]) for each in report.values()] == [
        (mib * 2**20 if isinstance(mib, int) else None, power / 100 if isinstance(power, int) else None)
        for mib, power in gpus
    ]


@pytest.mark.slow
def test_an_nvidia_smi_that_never_ends_is_refused(program):
    program("nvidia-smi", "exec yes")
    with pytest.raises(SourceError, match="more than 32 MiB"):
        read_nvidia_smi()
