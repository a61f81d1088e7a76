from mltop.model.snapshot import Source
from mltop.outputs.lines import text_of
from mltop.outputs.notices import Notice, explain_no_activity, explain_no_gpu, explain_no_process, find_notices
from tests.outputs.made import gpu, snapshot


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
        ("fault", "GPU 2: Gone."),
        ("warning", "stacks: No."),
        ("dim", "GPU 0-1: No GPM."),
    ]


def test_an_exporter_that_was_asked_for_is_missed():
    source = Source(name="dcgm", state="unavailable", detail="Refused.")
    assert find_notices(snapshot(sources=(source,))) == [("warning", "dcgm: Refused.")]


def test_a_long_notice_hangs_under_its_mark():
    assert [text_of(line) for line in Notice("fault", "one two three").lines(9)] == ["! one two", "  three"]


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
