import pytest
from msgspec.structs import replace

from mltop.model.job import Job
from mltop.model.link import Link, LinkTrouble
from mltop.model.nccl import Ras, RasCommunicator, RasRank
from mltop.model.snapshot import Source
from mltop.views.lines import text_of
from mltop.views.notices import Notice, explain_no_activity, explain_no_gpu, explain_no_process, find_notices
from tests.outputs.made import gpu, snapshot
from tests.views.test_findings import BARE


def test_a_healthy_gpu_at_its_power_cap_and_absent_hardware_raise_no_notice():
    absent = Source(name="rdma", state="unavailable", detail="No ports.")
    assert find_notices(snapshot(gpus=(gpu(0, throttle=("sw_power_cap",)),), sources=(absent,))) == []


def test_the_most_serious_comes_first_and_gpus_share_a_notice():
    gpus = gpu(0, activity_detail="No GPM."), gpu(1, activity_detail="No GPM."), gpu(2, state="lost", detail="Gone.")
    sources = (
        Source(name="nvml", state="ok", detail="GPU 2: Gone."),
        Source(name="stacks", state="denied", detail="No."),
    )
    assert find_notices(snapshot(gpus=gpus, sources=sources)) == [
        ("fault", "GPU 2", "Gone."),
        ("warning", "stacks", "No."),
        ("dim", "GPUs 0-1", "No GPM."),
    ]


@pytest.mark.parametrize(
    ("finding", "left"),
    [
        ({"kind": "straggler", "gpus": (0,)}, {"GPUs 0-1", "mlx5_0:1", "NCCL"}),
        ({"kind": "gpu_throttled", "gpus": (0,)}, {"GPU 1", "mlx5_0:1", "NCCL"}),
        ({"kind": "link_down", "links": ("mlx5_0:1",)}, {"GPUs 0-1", "NCCL"}),
        ({"kind": "rank_lost"}, {"GPUs 0-1", "mlx5_0:1"}),
    ],
)
def test_what_a_finding_says_is_not_said_again(finding, left):
    link = Link(
        name="mlx5_0:1", kind="roce", troubles=(LinkTrouble(kind="down", severity="critical", summary="Down."),)
    )
    group = RasCommunicator(id="0xa", ranks=(RasRank(rank=9, state="dead"),), missing_count=1)
    ras = Ras(state="ok", age_s=3, communicators=(group,))
    troubled = snapshot(
        gpus=tuple(gpu(index, throttle=("hw_thermal",)) for index in (0, 1)),
        links=(link,),
        jobs=(Job(pids=(1,), ras=ras),),
        findings=(replace(BARE, **finding),),
    )
    assert {notice.about.partition(": ")[0] for notice in find_notices(troubled)} == left


def test_an_exporter_that_was_asked_for_is_missed():
    source = Source(name="dcgm", state="unavailable", detail="Refused.")
    assert find_notices(snapshot(sources=(source,))) == [("warning", "dcgm", "Refused.")]


def test_a_long_notice_hangs_under_its_mark():
    assert [text_of(line) for line in Notice("fault", "GPU", "one two").lines(10)] == ["! GPU: one", "  two"]


def test_missing_activity_names_its_gpus_unless_it_is_all_of_them():
    old = gpu(0, activity_detail="No GPM.")
    reasons = [explain_no_activity(snapshot(gpus=gpus)) for gpus in ((old,), (old, gpu(1)), (gpu(1),))]
    assert reasons == ["No GPM.", "GPU 0: No GPM.", ""]


def test_an_empty_panel_gives_the_failure_behind_it():
    sources = tuple(Source(name=name, state="failed", detail=f"{name} broke.") for name in ("nvml", "processes"))
    assert explain_no_gpu(snapshot(sources=sources)) == "nvml broke."
    assert explain_no_process(snapshot(sources=sources)) == ["Processes cannot be read. processes broke."]


def test_the_demo_is_suggested_only_without_a_gpu():
    assert ["--demo" in str(explain_no_process(snapshot(gpus=gpus))) for gpus in ((), (gpu(0),))] == [True, False]
