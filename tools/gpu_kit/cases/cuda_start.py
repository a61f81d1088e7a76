"""What /proc shows of a process as it starts CUDA. Where NVML hides a job, that is how to tell a GPU job."""

from collections.abc import Iterator

from tools.gpu_kit.results import Check, check, skip
from tools.gpu_kit.stage import Json, Stage

EVENT_THREAD = "cuda-EvtHandlr"
WITH_CONTEXT = "the first CUDA tensor"


def run(stage: Stage) -> Iterator[Check]:
    (job,) = stage.start("cuda_start.py")
    steps = job.facts["steps"]
    stage.save("steps.json", steps)
    yield from check_threads(steps)
    claim = f"After {WITH_CONTEXT} it has a /dev/nvidia* device open"
    if stage.gpu.simulated:
        yield skip(claim, "the stand-in has no device files")
    else:
        devices = sorted(set(steps[WITH_CONTEXT]["device_descriptors"]))
        yield check(claim, devices, ", ".join(devices) or "none")


def check_threads(steps: Json) -> Iterator[Check]:
    for step, seen in steps.items():
        expected = step == WITH_CONTEXT
        claim = f"After {step} it has {'a' if expected else 'no'} thread named {EVENT_THREAD}"
        yield check(claim, (EVENT_THREAD in seen["threads"]) == expected, ", ".join(sorted(set(seen["threads"]))))
