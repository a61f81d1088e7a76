"""A job that leaks until the GPU is full. It is over too soon for `memory_growth`, so the recording is judged."""

from collections.abc import Iterator

from tools.gpu_kit.results import Check, check, check_range
from tools.gpu_kit.stage import Stage, find_gpu, gpu_use

_RECORDER_ENDS_S = 5


def run(stage: Stage) -> Iterator[Check]:
    (job,) = stage.start("train.py --leak", hooked=True)
    status = job.process.wait()
    ran_out = "OutOfMemoryError" in job.log.read_text(errors="replace")
    yield check("The job dies of an OutOfMemoryError", ran_out, "it does" if ran_out else f"see {job.log.name}")
    yield check("`mltop run` passes its exit status on", status == 1, status)
    yield check(
        "`mltop record` ends with the job",
        stage.recorder_ends(_RECORDER_ENDS_S),
        f"waited {_RECORDER_ENDS_S} s at most",
    )

    snapshots = stage.stop_recording()
    total_bytes = find_gpu(snapshots[0], stage.gpu.uuid)["memory_total_bytes"]
    held_pct = [100 * held / total_bytes for each in snapshots if (held := gpu_use(each, job.pid).get("memory_bytes"))]
    # It takes an eighth of the memory each second, which is also the time between two snapshots.
    yield check_range("The recording shows it nearly filling the GPU, in percent", max(held_pct, default=None), 75, 100)
    rise_pct = max(held_pct) - held_pct[0] if held_pct else None
    yield check_range("The recording shows that rise, in points", rise_pct, 20, 100)
    exited = [each["exited"] for each in stage.mltop("why", stage.recording, keep="why.json")["run"]["jobs"]]
    yield check("`mltop why` on the recording says that the job exited", exited == [True], exited)
