"""The flight recorder of a rank on real NCCL: what mltop reads from outside, against PyTorch's own dump."""

import math
from collections.abc import Iterator

from tools.gpu_kit.results import Check, check, skip
from tools.gpu_kit.stage import Json, Stage, find_process

_DTYPES = {"Float": "float32", "BFloat16": "bfloat16", "Long": "int64"}


def run(stage: Stage) -> Iterator[Check]:
    (job,) = stage.start("collectives.py", env={"TORCH_FR_BUFFER_SIZE": "2000"})
    if not job.facts["known"]:
        yield skip("mltop reads the flight recorder", "PyTorch is older than 2.8")
        return
    process = find_process(stage.mltop("--pid", job.pid, keep="snapshot.json"), job.pid)
    groups = [
        (each["backend"], each["ranks"], each["issued"], each["completed"]) for each in process.get("groups") or ()
    ]
    expected = [_describe(each) for each in job.facts["entries"]]
    holds = groups == [("nccl", [0], len(expected), len(expected))]
    yield check("mltop lists the group, with all its collectives ended", holds, process.get("groups_detail") or groups)
    fields = "number", "name", "elements", "dtype", "site"
    calls = [[each[name] for name in fields] for each in process.get("last_collectives") or ()]
    yield check("Their numbers, names, sizes, types and lines are those of the dump", calls == expected != [], calls)


def _describe(entry: Json) -> list[object]:
    name, frame = entry["profiling_name"].partition(":")[2], entry["frames"][-1]
    elements, dtype = math.prod(entry["input_sizes"][0]), _DTYPES[entry["input_dtypes"][0]]
    return [entry["collective_seq_id"], name, elements, dtype, f"{frame['filename']}:{frame['line']}"]
