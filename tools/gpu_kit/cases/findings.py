"""`mltop why` on a training job with a planted fault, or on a healthy one that resembles it."""

from collections.abc import Iterator
from typing import NamedTuple

from tools.gpu_kit.cases.figures import check_process_memory
from tools.gpu_kit.results import Check, check, check_range, skip
from tools.gpu_kit.stage import JOBS, Job, Json, Stage, find_process, gpu_use

_ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "NCCL_SOCKET_IFNAME": "lo"}


class Fault(NamedTuple):
    """The first finding that is expected."""

    kind: str
    mark: str | None = None  # of the line in jobs/train.py that it must name
    alarm: bool = True  # if not, `info` will do


def run(stage: Stage, options: str, fault: Fault | None = None) -> Iterator[Check]:
    """`options` are those of jobs/train.py."""
    (job,) = stage.start(f"train.py {options}", env=_ONE_RANK if "--nccl" in options else None)
    report = ask_why(stage, job)
    yield from judge(report, job.pid, fault)
    if "--hold" in options:
        yield check_process_memory(report["snapshots"][0], job)
    if version := job.facts["nccl"]:
        process = find_process(report["snapshots"][0], job.pid)
        found = (process.get("nccl") or {}).get("version")
        yield check("It has PyTorch's version of NCCL", found == version, f"{found} in mltop, {version} in PyTorch")
        place = process.get("rank"), process.get("world_size")
        yield check("It is rank 0 of 1", place == (0, 1), "rank {} of {}".format(*place))


def run_shared(stage: Stage, options: str, fault: Fault | None = None) -> Iterator[Check]:
    """As `run`, beside a second job that keeps the same GPU busy and holds another amount of memory."""
    job, other = stage.start(f"train.py {options}", "load.py matmul")
    report = ask_why(stage, job, other)
    yield from judge(report, job.pid, fault)
    snapshot = report["snapshots"][0]
    yield from (check_process_memory(snapshot, each) for each in (job, other))
    claim = "The two take turns, so their utilization adds up to the GPU's"
    if stage.gpu.simulated:
        yield skip(claim, "the stand-in runs both at once")
        return
    shares = [gpu_use(snapshot, each.pid).get("sm_util_pct") for each in (job, other)]
    yield check_range(claim, None if None in shares else sum(filter(None, shares)), 80, 110)


def ask_why(stage: Stage, *jobs: Job) -> Json:
    return stage.mltop("why", "--pid", ",".join(str(job.pid) for job in jobs), keep="why.json")


def judge(report: Json, pid: int, fault: Fault | None) -> Iterator[Check]:
    """Check the output of `mltop why --json`. Silence counts as health only if mltop saw the job and its GPU."""
    snapshot, findings = report["snapshots"][0], report["findings"]
    process = find_process(snapshot, pid)
    state = process.get("profile_state", "not listed")
    yield check("Its stacks are sampled", state == "ok", process.get("profile_detail") or state)
    yield check("It is listed on its GPU", gpu_use(snapshot, pid), gpu_use(snapshot, pid) or "it has no GPU")

    alarms = [each for each in findings if each["severity"] != "info"]
    if fault is None:
        yield check("It draws no warning", not alarms, _describe(alarms or findings))
        return
    first: Json = next(iter(alarms if fault.alarm else findings), {})
    is_right = first.get("kind") == fault.kind and first["pids"] == [pid]
    yield check(
        f"The first {'warning' if fault.alarm else 'finding'} is {fault.kind}, of this job",
        is_right,
        _describe(findings),
    )
    if is_right and fault.mark:
        site = marked_site(fault.mark)
        yield check(f"It names the line marked `{fault.mark}`", first["site"] == site, first["site"])


def marked_site(mark: str) -> str:
    script = JOBS / "train.py"
    lines = script.read_text(encoding="utf-8").splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if line.endswith(f"# mark: {mark}"))
    return f"{script}:{number}"


def _describe(findings: list[Json]) -> str:
    return " ".join(f"[{each['severity']} {each['kind']}] {each['summary']}" for each in findings) or "no finding"
