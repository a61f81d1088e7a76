"""The answer of `mltop why`."""

from collections import Counter
from collections.abc import Sequence
from statistics import median

from mltop.diagnosis.checks import kind_order
from mltop.diagnosis.gathering import gather_findings, gather_transports, gather_unchecked
from mltop.diagnosis.verdict import judge_round
from mltop.diagnosis.words import capital, name
from mltop.model.arithmetic import mean
from mltop.model.gpu import BUSY_PCT
from mltop.model.hosts import host_ranges
from mltop.model.process import SERVERS, Process
from mltop.model.profile import PHASES
from mltop.model.rank_groups import Member, group_ranks
from mltop.model.shares import by_site
from mltop.model.snapshot import SCHEMA, Round, Snapshot
from mltop.model.units import duration, estimate, numbered, percent, plural
from mltop.views.findings import finding_lines, unchecked_lines
from mltop.views.heading import SIMULATED
from mltop.views.lines import Line, clipped, dim, join, labelled, paragraphs, plain, wrap
from mltop.views.op_table import list_ops, step_word
from mltop.views.process_rows import short_command
from mltop.views.verdict import verdict_lines

_MOST_JOBS, _MOST_LINES = 8, 3
_NOTABLE_PCT, _UNLIKE_POINTS = 3, 25
_WIDEST = 110


def as_report(snapshots: Sequence[Snapshot]) -> dict[str, object]:
    findings = [finding for snapshot in snapshots for finding in snapshot.findings]
    if snapshots[1:]:  # each host's are in order already
        findings.sort(key=lambda finding: kind_order(finding.kind))
    return {
        "schema": SCHEMA,
        "findings": sorted(findings, key=lambda finding: -finding.seriousness),
        "unchecked": list(dict.fromkeys(each for snapshot in snapshots for each in snapshot.unchecked)),
        "snapshots": snapshots,
    }


def draw_why(snapshots: Round, width: int) -> list[Line]:
    width, findings = min(width, _WIDEST), gather_findings(snapshots)
    watched_s = max(each.seen_s for each in snapshots)
    hosts = host_ranges(each.host.name for each in snapshots)
    heading = join(
        [
            SIMULATED if snapshots[0].simulated else [],
            dim(f"{hosts}, watched for {duration(watched_s)}" if watched_s else hosts),
        ]
    )
    jobs, reached = _sort_jobs(snapshots), tuple(each for each in snapshots if each.reached)
    narrower = "--user or --slurm shows fewer." if snapshots[0].remote else "--pid shows one."
    more = f"Also checked: {plural(len(jobs) - _MOST_JOBS, 'more job')}. {narrower}" if jobs[_MOST_JOBS:] else ""
    unchecked = unchecked_lines(gather_unchecked(reached), width) if reached else []
    sections = [
        [heading],
        verdict_lines(judge_round(snapshots), width),
        *(finding_lines(finding, width) for finding in findings),
        _host_troubles(snapshots, width),
        *(_account(members, width) for members in jobs[:_MOST_JOBS]),
        wrap(more, width, "dim"),
        [[("Not checked", "bold")], *unchecked] if unchecked and jobs else [],
    ]
    return [clipped(line, width) for line in paragraphs(sections)]


def _host_troubles(snapshots: Round, width: int) -> list[Line]:
    troubles = gather_transports(snapshots)
    lines = (line for each in troubles for line in wrap(each.text, width - 2, "dim" if each.reached else "warning"))
    return [[("Hosts", "bold")], *([("  ", ""), *line] for line in lines)] if troubles else []


def _sort_jobs(snapshots: Round) -> list[list[Member]]:
    """Return the jobs: those with findings first, and then the busiest."""
    named = {(finding.host, pid) for each in snapshots for finding in each.findings for pid in finding.pids}
    return sorted(
        (group.members for group in group_ranks(snapshots)),
        key=lambda job: (
            named.isdisjoint((snapshot.host.name, each.pid) for snapshot, each in job),
            -sum(each.cpu_pct or 0 for _, each in job),
        ),
    )


def _account(job: list[Member], width: int) -> list[Line]:
    members = [process for _, process in job]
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
    facts = {
        "Host time": ", ".join(phases),
        "Mostly in": list_ops(ops),
        "GPU": _describe_gpus(job, waits=shares["sync"] + shares["transfer"]),
        "CPU": _describe_cpus(members),
    }
    roles = Counter(each.role for each in members if each.role and each.role not in SERVERS)
    role = f" ({', '.join(plural(count, each) for each, count in roles.items())})" if len(roles) > 1 else ""
    where = f" on {host_ranges(snapshot.host.name for snapshot, _ in job)}" if job[0][0].remote else ""
    title = join(
        [
            [(f"{capital(name(members))}{role}{where}", "bold")],
            plain(short_command(members[0])),
            dim(step) if step else [],
        ]
    )
    return [title, *labelled(facts, width)]


def _describe_cpus(members: list[Process]) -> str | None:
    if not (known := [each.cpu_pct for each in members if each.cpu_pct is not None]):
        return None
    if max(known) - min(known) >= _UNLIKE_POINTS:
        return f"{percent(min(known))} to {percent(max(known))} of a core each"
    return f"{percent(sum(known) / len(known))} of a core{' each' * (len(members) > 1)}"


def _describe_gpus(job: list[Member], waits: float) -> str | None:
    used = {(snapshot.host.name, use.index) for snapshot, each in job for use in each.gpus}
    if not used and any(each.on_gpu for _, each in job):
        return "in use, but the driver does not list this job. The host's waits can be the GPU's time."
    hosts = {snapshot.host.name: snapshot for snapshot, _ in job}
    gpus = [gpu for host, each in hosts.items() for gpu in each.gpus if (host, gpu.index) in used and gpu.state == "ok"]
    figures = {
        "utilization": mean(gpu.util_pct for gpu in gpus),
        "SM activity": mean(gpu.sm_active_pct for gpu in gpus),
        "tensor": mean(gpu.tensor_active_pct for gpu in gpus),
        "DRAM": mean(gpu.dram_active_pct for gpu in gpus),
    }
    if not (known := ", ".join(f"{what} {percent(pct)}" for what, pct in figures.items() if pct is not None)):
        return None
    quiet = all(finding.severity == "info" for each in hosts.values() for finding in each.findings)
    busy = (figures["utilization"] or 0) >= BUSY_PCT and quiet
    which = plural(len(used), "GPU") if len(hosts) > 1 else numbered("GPU", (index for _, index in used))
    note = ". The host's waits are the GPU's time, not the cost of those lines." if busy and waits >= 25 else ""
    return f"{known} ({which}){note}"
