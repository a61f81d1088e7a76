import pytest
from msgspec.structs import replace

from mltop.model.ending import Ending
from mltop.model.finding import Evidence, Finding, Standstill, Unchecked
from mltop.model.log import LogLine
from mltop.model.profile import Op
from mltop.views.findings import finding_lines, unchecked_lines
from mltop.views.lines import text_of, width_of
from tests.outputs.made import NOW

BARE = Finding(id="a", kind="stalled", severity="critical", since=NOW, summary="It hangs.", advice="Look.", host="node")
WHOLE = replace(
    BARE,
    pids=(103,),
    ranks=(3,),
    gpus=(2, 3),
    links=("mlx5_3:1",),
    site="/home/ada/dataset.py:41",
    code="text = file.read()",
    places=(
        Standstill(pids=(103,), ranks=(3,), op="read", site="/home/ada/dataset.py:41"),
        Standstill(pids=(100, 101, 102), ranks=(0, 1, 2), op="all_reduce"),
    ),
    evidence=(Evidence("without a change", 75, "s"), Evidence("SM activity", 4, "pct")),
    symptoms=("Few SMs work.",),
)


def texts(lines):
    return [text_of(line) for line in lines]


def test_a_finding_reads_without_colour():
    assert texts(finding_lines(WHOLE, 80)) == [
        "CRITICAL  stalled",
        "It hangs.",
        "Where     rank 3, PID 103, GPUs 2-3, mlx5_3:1",
        "          /home/ada/dataset.py:41",
        "            text = file.read()",
        "Stacks    rank 3     read at dataset.py:41",
        "          ranks 0-2  all_reduce",
        "Advice    Look.",
        "Evidence  1m15s  without a change",
        "             4%  SM activity",
        "Explains  · Few SMs work.",
    ]


@pytest.mark.parametrize(
    ("summary", "step"), [("It died.", "at step 1,200 of 5,000, "), ("It died at step 1,200.", "")]
)
def test_an_ending_quotes_its_log_and_does_not_repeat_its_step(summary, step):
    op = Op(name="torch.save", phase="checkpoint", pct=100, site="/job/train.py:9", source="run")
    ending = Ending(id="a", outcome="crashed", summary=summary, step=1200, total_steps=5000, last_op=op, last_op_s=12)
    quotes = LogLine("slurm-81234.out", 40312, "OSError: [/b] is full"), LogLine("sacct", None, "FAILED")
    assert texts(finding_lines(replace(BARE, summary=summary, ending=ending, lines=quotes), 80))[2:-1] == [
        f"Last seen {step}in torch.save (train.py:9), for 12s",
        "Log       slurm-81234.out:40312",
        "            OSError: [/b] is full",
        "          sacct",
        "            FAILED",
    ]


def test_what_a_finding_lacks_is_left_out():
    assert texts(finding_lines(BARE, 80)) == ["CRITICAL  stalled", "It hangs.", "Advice    Look."]


@pytest.mark.parametrize(
    ("value", "unit", "text"),
    [
        (0.4, "pct", "0.4%"),
        (0.02, "s", "20.0 ms"),
        (2**30, "bytes", "1.0 GiB"),
        (2e9, "bytes_per_s", "2.0 GB/s"),
        (4e11, "bits_per_s", "400 Gb/s"),
        (1.02, "cores", "1 core"),
        (330.2, "w", "330 W"),
        (1200, "mhz", "1200 MHz"),
        (91, "c", "91°C"),
        (1234567.0, "count", "1,234,567"),
        (2.5, "furlongs", "2.5 furlongs"),
    ],
)
def test_a_figure_is_written_in_its_unit(value, unit, text):
    lines = finding_lines(replace(BARE, evidence=(Evidence("name", value, unit),)), 80)
    assert f"Evidence  {text}  name" in texts(lines)


@pytest.mark.parametrize("width", [12, 40, 50, 80])
def test_foreign_text_fits_and_stays_text(width):
    odd = "訓練[/b]\x1b[2J" * 20
    place = Standstill(pids=tuple(range(0, 400, 2)), op=odd, site=odd)
    finding = replace(WHOLE, kind=odd, summary=odd, site=odd, code=odd, links=(odd,), places=(place,), symptoms=(odd,))
    lines = finding_lines(replace(finding, lines=(LogLine(odd, 1, odd),)), width)
    assert max(map(width_of, lines)) <= width
    assert all(text.isprintable() for text in texts(lines))


def test_only_a_critical_finding_is_red():
    def roles(severity):
        return {role for line in finding_lines(replace(WHOLE, severity=severity), 80) for _, role in line}

    marks = [roles(severity) & {"fault", "warning"} for severity in ("info", "warning", "critical")]
    assert marks == [set(), {"warning"}, {"fault"}]


def test_kinds_with_the_same_reason_share_a_line():
    pairs = ("straggler", "No stacks."), ("gpu_fault", "No GPU."), ("stalled", "No stacks."), ("stalled", "No stacks.")
    lines = unchecked_lines([Unchecked(*pair) for pair in pairs], 80)
    assert texts(lines) == ["· stalled, straggler: No stacks.", "· gpu_fault: No GPU."]
