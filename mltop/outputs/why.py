"""The answer of `mltop why`."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from mltop.analysis.findings.device import BUSY_PCT
from mltop.analysis.findings.shares import by_site
from mltop.analysis.findings.unchecked import was_assessed
from mltop.analysis.findings.words import capital, name
from mltop.analysis.rates import mean
from mltop.model.process import Process
from mltop.model.profile import PHASES
from mltop.model.snapshot import SCHEMA, Snapshot
from mltop.model.units import duration, estimate, percent, ranges, short_site
from mltop.outputs.findings import finding_lines, unchecked_lines
from mltop.outputs.heading import SIMULATED
from mltop.outputs.lines import Line, dim, fit, join, labelled, plain, width_of, wrap
from mltop.outputs.op_table import step_word
from mltop.outputs.process_rows import short_command

_MOST_JOBS, _MOST_LINES = 8, 3
_NOTABLE_PCT = 3
_WIDEST = 110


def as_report(snapshots: Sequence[Snapshot]) -> dict[str, object]:
    findings = [finding for snapshot in snapshots for finding in snapshot.findings]
    return {
        "schema": SCHEMA,
        "findings": sorted(findings, key=lambda finding: -finding.seriousness),
        "unchecked": list(dict.fromkeys(each for snapshot in snapshots for each in snapshot.unchecked)),
        "snapshots": snapshots,
    }


def draw_why(snapshot: Snapshot, width: int) -> list[Line]:
    width = min(width, _WIDEST)
    heading = join(
        [
            SIMULATED if snapshot.simulated else [],
            dim(f"{snapshot.host.name}, watched for {duration(snapshot.interval_s)}"),
        ]
    )
    jobs = _find_jobs(snapshot)
    more = f"{len(jobs) - _MOST_JOBS} more jobs were checked too. --pid shows one." if jobs[_MOST_JOBS:] else ""
    unchecked = unchecked_lines(snapshot.unchecked, width)
    sections = [
        [heading],
        _verdict(snapshot, width, watched=bool(jobs)),
        *(finding_lines(finding, width) for finding in snapshot.findings),
        *(_account(snapshot, members, width) for members in jobs[:_MOST_JOBS]),
        wrap(more, width, "dim"),
        [[("Not checked", "bold")], *unchecked] if unchecked and jobs else [],
    ]
    lines = [line for section in sections if section for line in (*section, [])]
    return [fit(line, min(width_of(line), width)) for line in lines[:-1]]


def _verdict(snapshot: Snapshot, width: int, *, watched: bool) -> list[Line]:
    if not watched:
        reason = next((each.reason for each in snapshot.unchecked if each.kind == "stalled"), "")
        return wrap(f"There is no job to judge. {reason}", width, "warning")
    if any(finding.severity != "info" for finding in snapshot.findings):
        return []
    if not was_assessed(snapshot):
        return wrap("Nothing wrong was seen, but important checks could not be made. See below.", width, "warning")
    return wrap("No problem found.", width, "good")


def _find_jobs(snapshot: Snapshot) -> list[list[Process]]:
    """Those with findings first, and then the busiest."""
    jobs: defaultdict[str | int, list[Process]] = defaultdict(list)
    for process in snapshot.processes:
        if process.role not in ("launcher", "loader"):
            jobs[process.job or process.pid].append(process)
    named = {pid for finding in snapshot.findings for pid in finding.pids}
    return sorted(
        jobs.values(),
        key=lambda members: (
            named.isdisjoint(each.pid for each in members),
            -sum(each.cpu_pct or 0 for each in members),
        ),
    )


def _account(snapshot: Snapshot, members: list[Process], width: int) -> list[Line]:
    profiles = [each.profile for each in members if each.profile]
    shares = {phase: mean(each.phases.get(phase) for each in profiles) or 0 for phase in PHASES}
    phases = [
        f"{phase} {percent(pct)}"
        for phase, pct in sorted(shares.items(), key=lambda each: -each[1])
        if pct >= _NOTABLE_PCT
    ]
    ops = [op for op in by_site(profiles)[:_MOST_LINES] if op.pct >= _NOTABLE_PCT]
    timed = [each for each in profiles if each.step_s]
    step = f"{step_word(timed[0])} {estimate(median(each.step_s or 0 for each in timed))}" if timed else ""
    cpu_pct = mean(each.cpu_pct for each in members)
    facts = {
        "Host time": ", ".join(phases),
        "Mostly in": ", ".join(
            f"{op.name} {percent(op.pct)}" + (f" ({short_site(op.site)})" if op.site else "") for op in ops
        ),
        "GPU": _describe_gpus(snapshot, members, waits=shares["sync"] + shares["transfer"]),
        "CPU": None if cpu_pct is None else f"{percent(cpu_pct)} of a core{' each' * (len(members) > 1)}",
    }
    title = join([[(capital(name(members)), "bold")], plain(short_command(members[0])), dim(step) if step else []])
    return [title, *labelled(facts, width)]


def _describe_gpus(snapshot: Snapshot, members: list[Process], waits: float) -> str | None:
    indices = {use.index for each in members for use in each.gpus}
    gpus = [gpu for gpu in snapshot.gpus if gpu.index in indices and gpu.state == "ok"]
    figures = {
        "utilization": mean(gpu.util_pct for gpu in gpus),
        "SM activity": mean(gpu.sm_active_pct for gpu in gpus),
        "tensor": mean(gpu.tensor_active_pct for gpu in gpus),
        "DRAM": mean(gpu.dram_active_pct for gpu in gpus),
    }
    if not (known := ", ".join(f"{what} {percent(pct)}" for what, pct in figures.items() if pct is not None)):
        return None
    busy = (figures["utilization"] or 0) >= BUSY_PCT and all(each.severity == "info" for each in snapshot.findings)
    note = ". The host's waits are the GPU's time, not the cost of those lines." if busy and waits >= 25 else ""
    return f"{known} (GPU {ranges(indices)}){note}"
