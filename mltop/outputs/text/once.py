"""One snapshot as compact text."""

from msgspec.structs import replace

from mltop.model.process import Process
from mltop.model.snapshot import Round, Snapshot
from mltop.model.step_time import step_time, step_time_s, step_word
from mltop.model.units import plural
from mltop.model.wait_words import summarize_wait
from mltop.views.bars import legend, phase_name
from mltop.views.collective_table import collective_lines
from mltop.views.columns import draw_table, with_priorities
from mltop.views.findings import summary_lines
from mltop.views.gpu_table import gpu_columns, gpu_rows
from mltop.views.heading import SIMULATED, describe_gpus, describe_host
from mltop.views.job_facts import job_lines
from mltop.views.job_table import JOB_COLUMNS, job_rows
from mltop.views.lines import Line, beside, dim, hanging, join, join_fitting, join_sections, paragraphs, plain, wrap
from mltop.views.link_facts import find_gaps
from mltop.views.link_table import link_columns, network_summary
from mltop.views.link_tree import link_rows, shown_links
from mltop.views.notices import explain_no_gpu, explain_no_process, find_notices
from mltop.views.op_table import OP_COLUMNS, describe_sampling, describe_unread, loader_ops, share
from mltop.views.process_rows import process_rows, short_command
from mltop.views.process_table import process_columns
from mltop.views.progress import join_parts, summarize_jobs
from mltop.views.verdict import describe_no_finding

_OPS_SHOWN, _LOADER_OPS_SHOWN, _JOBS_SHOWN = 12, 4, 8


def draw_once(snapshot: Snapshot, width: int, *, attached: bool) -> list[Line]:
    """Return the tables. If `attached`, they include each process's phases and ops, and each job's communication."""
    sections = [
        [once_heading(snapshot, describe_host(snapshot), describe_gpus(snapshot), width)],
        finding_section(snapshot, width),
        progress_section((snapshot,), width),
        _processes(snapshot, width, attached=attached),
        _gpus(snapshot, width),
        *(_profile(process, width) for process in snapshot.processes if attached),
        _network(snapshot, width),
        _jobs(snapshot, width, attached=attached),
        notice_section(snapshot, width, remarks=True),
    ]
    return join_trimmed(sections, width)


def once_heading(snapshot: Snapshot, before: list[Line], after: list[Line], width: int) -> Line:
    """Return the first line: the parts `before`, the time, and the parts `after`, as many as fit."""
    clock = dim(f"{snapshot.time.astimezone():%Y-%m-%d %H:%M:%S}")
    return join_fitting([SIMULATED if snapshot.simulated else [], *before, clock, *after], width)


def progress_section(snapshots: Round, width: int) -> list[Line]:
    """Return a line for each job's progress, with its settings below, or the reason why its progress is unknown."""
    lines: list[Line] = []
    jobs = summarize_jobs(snapshots)
    for job in jobs[:_JOBS_SHOWN]:
        lines += [join_parts(job.parts, width), *beside([], wrap(job.note, width - 2, "dim"), 2)]
    more = len(jobs) - _JOBS_SHOWN
    return lines + ([dim(f"--json has {plural(more, 'more job')}.")] if more > 0 else [])


def join_trimmed(sections: list[list[Line]], width: int) -> list[Line]:
    return [_trimmed(line) for line in join_sections(sections, width)]


def _gpus(snapshot: Snapshot, width: int) -> list[Line]:
    if snapshot.gpus:
        return draw_table(gpu_columns(snapshot.gpus), gpu_rows(snapshot.gpus), width)
    nvml = snapshot.source("nvml")
    return wrap(explain_no_gpu(snapshot), width, "dim") if nvml is None or nvml.state in ("ok", "unavailable") else []


def _processes(snapshot: Snapshot, width: int, *, attached: bool) -> list[Line]:
    stacks = snapshot.source("stacks")
    if not snapshot.processes:
        reasons = [stacks.detail] if attached and stacks and stacks.detail else explain_no_process(snapshot)
        return [line for reason in reasons for line in wrap(reason, width, "dim")]
    rows = process_rows(snapshot.processes)
    # With no screen to select a row on, the command is what tells processes apart.
    columns = with_priorities(process_columns(snapshot.time), {"COMMAND": 4})
    key = legend((phases for row in rows if (phases := row.phases)), width)
    return draw_table(columns, rows, width) + ([key] if key else [])


def _profile(process: Process, width: int) -> list[Line]:
    title: Line = [(f"PID {process.pid}", "bold"), (f"  {short_command(process)}", "")]
    if (profile := process.profile) is None:
        reason = process.profile_detail if process.profile_state == "unavailable" else None
        return [title, *wrap(reason, width)] if reason else []
    loaders = loader_ops(process)[:_LOADER_OPS_SHOWN]
    step = [plain(f"{step_word(profile)} {step_time(step_s)}")] if (step_s := step_time_s(process)) else []
    largest = sorted(profile.phases.items(), key=lambda entry: -entry[1])
    phases = (join([phase_name(phase), plain(share(pct))], " ") for phase, pct in largest if pct)
    return [
        title,
        *wrap(f"Host time of {profile.thread}: {describe_sampling(profile)}", width, "dim"),
        *wrap(describe_unread(profile), width, "warning"),
        join_fitting([*step, *phases], width),
        *(wrap(summarize_wait(process.wait), width) if process.wait else []),
        *draw_table(OP_COLUMNS, profile.ops[:_OPS_SHOWN], width),
        *([dim("Its loader workers:"), *draw_table(OP_COLUMNS, loaders, width)] if loaders else []),
    ]


def _network(snapshot: Snapshot, width: int) -> list[Line]:
    links = shown_links(snapshot.links)
    table = draw_table(link_columns(), link_rows(links), width) if any(link.rdma for link in links) else []
    notes = [line for gap in find_gaps(links) for line in hanging(gap, width, "dim")]
    return [*table, network_summary(snapshot, width), *notes]


def _jobs(snapshot: Snapshot, width: int, *, attached: bool) -> list[Line]:
    if not (rows := [row for row in job_rows(snapshot, detailed=attached) if not _only_loads_nccl(row.members[0])]):
        hidden = next((each for each in snapshot.processes if attached and each.tcp_detail), None)
        reason = f"The TCP traffic of PID {hidden.pid} is unknown. {hidden.tcp_detail}" if hidden else ""
        return wrap(reason, width, "dim")
    sections = [draw_table(JOB_COLUMNS, rows, width)]
    for row in (row for row in rows if row.is_job and (attached or row.job.ras)):
        sections += [job_lines(row, width), collective_lines(row.members, width) if attached else []]
    return paragraphs(sections)


def _only_loads_nccl(process: Process) -> bool:
    """Return True for a job on one GPU, as PyTorch's CUDA build loads NCCL whether or not it is used."""
    nccl = process.nccl
    return not process.job and nccl is not None and not (nccl.transport_source or nccl.warnings or nccl.collectives)


def finding_section(snapshot: Snapshot, width: int) -> list[Line]:
    """Return the findings and the serious notices, or else what the lack of them means."""
    lines: list[Line] = []
    for finding in snapshot.findings:
        lines += summary_lines(finding, width)
        if finding.kind.startswith(("gpu_", "link_")):  # its cause and remedy take the place of missing figures
            lines += beside([], wrap(finding.advice, width - 2), 2)
    warnings = notice_section(snapshot, width, remarks=False)
    if lines:
        return [*lines, *wrap("mltop why gives the evidence, and what to do.", width, "dim"), *warnings]
    if warnings:
        return warnings
    # Endings are among the remarks.
    return wrap(
        describe_no_finding(replace(snapshot, endings=()), remedy="mltop why watches for longer to find out."), width
    )


def notice_section(snapshot: Snapshot, width: int, *, remarks: bool) -> list[Line]:
    """Return the notices that are mere remarks, or else the others."""
    notices = (each for each in find_notices(snapshot) if (each.role == "dim") == remarks)
    return [line for notice in notices for line in notice.lines(width)]


def _trimmed(line: Line) -> Line:
    while line and not line[-1][0].strip() and not line[-1][1]:
        line = line[:-1]
    return line
