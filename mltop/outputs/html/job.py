"""One job: its time budget, phases over time, ranks, ops and flame graph."""

from collections.abc import Sequence
from operator import methodcaller

from mltop.diagnosis.words import job_name
from mltop.model.profile import PHASES, Op
from mltop.model.run import BUDGET, JobRun, Member, Run
from mltop.model.units import duration, estimate, percent, ranges, short_site
from mltop.outputs.html.axis import Axis
from mltop.outputs.html.flame import flame_graph
from mltop.outputs.html.graph import Graphs, Series
from mltop.outputs.html.markup import Content, Html, clip, tag
from mltop.outputs.html.parts import (
    DASH,
    Column,
    Table,
    colour_of,
    dim,
    figure,
    known,
    left_out,
    note,
    phase_bar,
    phase_legend,
    stacked_bar,
    swatch,
)
from mltop.outputs.text.run import HIDDEN_COLLECTIVES, ending
from mltop.recording.account.episodes import names_job, names_member
from mltop.recording.account.job import JobAccount
from mltop.recording.account.steps import mean_step_s
from mltop.views.op_table import share
from mltop.views.process_rows import shorten_command

_MOST_MEMBERS, _MOST_OPS, _FIRST_OPS = 64, 50, 12


def gpu_hours(hours: float) -> str:
    decimals = sum(hours < limit for limit in (100, 10, 1))
    return "<0.001" if 0 < hours < 0.001 else f"{hours:,.{decimals}f}"


def energy(watt_hours: float) -> str:
    return f"{watt_hours / 1000:,.1f} kWh" if watt_hours >= 999.5 else f"{round(watt_hours, 2):.3g} Wh"


def job_card(job: JobRun, account: JobAccount, run: Run, axis: Axis, *, unfolded: bool) -> Html:
    graphs = Graphs(axis, account.buckets.all, [each for each in run.findings if not each.pids or names_job(each, job)])
    phases = [Series(phase, colour_of(phase), methodcaller("share_pct", phase)) for phase in PHASES]
    figures = [
        graphs.areas("Phases of host time", phases, percent),
        graphs.lines(
            f"{step_name(job)} time, estimated", [Series("", "s0", mean_step_s)], lambda s: estimate(s).lstrip("~")
        ),
    ]
    flame = flame_graph(account.stack_seconds, account.loader_stack_seconds)
    on_gpu = "On a GPU, kernel time shows where the host next waits." if job.gpu_hours else None
    parts: dict[str, Content] = {
        "Time budget": _budget(job),
        "At the end": note(clip(last)) if (last := ending(job)) else None,
        "Over time": (note("A blank is a time without samples."), tag("div", figures, class_="graphs"))
        if any(figures)
        else None,
        "Ranks" if job.members[1:] else "Process": _members(job, run),
        "Ops": _ops(job.ops, "Shares of sampled host time, over all its processes. ", on_gpu),
        "Loader workers' ops": _ops(job.loader_ops, "Shares of their own time, which passes beside the loop's."),
        "Flame graph": flame if account.has_stacks or not run.hosts else None,
    }
    body = (tag("div", tag("h3", title), each, data_key=title) for title, each in parts.items() if each)
    unsampled = None if job.phases else note("No stacks were taken of it, so its phases and ops are unknown.")
    key = clip(job.id, 200)
    return tag("details", _summary(job), unsampled, body, class_="job", data_key=key, open="" if unfolded else None)


def step_name(job: JobRun) -> str:
    return "Micro-batch" if job.step_unit == "microbatch" else "Step"


def _summary(job: JobRun) -> Html:
    facts = [figure(job.wall_s, duration)]
    if job.gpu_hours:
        facts.append(tag("span", figure(job.gpu_hours, gpu_hours), " GPU-hours held"))
    if known(job.energy_wh) is not None:
        facts.append(figure(job.energy_wh, energy))
    name = tag("b", clip(job_name(job), 60) if job.members else "Job")
    command = tag("code", clip(shorten_command(job.command), 300))
    costs = tag("span", (tag("span", each) for each in facts), class_="facts")
    return tag("summary", tag("span", name, command, costs, class_="heading"), stacked_bar(job.budget, "bar budget"))


def _budget(job: JobRun) -> Content:
    def part_of(whole: float, name: str) -> float | None:
        return None if (pct := known(job.budget[name])) is None else whole * pct / 100

    def meaning(name: str) -> Content:
        if job.budget[name] is None:
            return dim(f"Collectives: {HIDDEN_COLLECTIVES}")
        return dim(BUDGET[name], ", with the host's work while its GPU is busy" * (name == "productive" and on_gpu))

    hidden, on_gpu = "communication" if job.phases else None, bool(job.gpu_hours)
    shown = [name for name, pct in job.budget.items() if pct or (pct is None and name == hidden)]
    table = Table[str](
        (Column("Wall time", "text"), swatch),
        (Column("Share"), lambda name: tag("b", figure(job.budget[name], share))),
        (Column("Time"), lambda name: figure(part_of(job.wall_s, name), duration)),
        (Column("GPU-hours"), lambda name: figure(part_of(job.gpu_hours, name) if job.gpu_hours else None, gpu_hours)),
        (Column("", "wide minor"), meaning),
    )
    return table.of(shown) if shown else None


def _members(job: JobRun, run: Run) -> Content:
    serious = [each for each in run.findings if each.severity != "info"]
    blamed = {id(member) for member in job.members if any(names_member(each, member) for each in serious)}
    odd = blamed if len(blamed) < len(job.members) else set()

    def rank(member: Member) -> Content:
        flag = tag("span", "▲ ", class_="flag warning", title="A finding names it") if id(member) in odd else None
        return DASH if member.rank is None and not flag else (flag, tag("b", figure(member.rank, str)))

    table = Table[Member](
        (Column("Rank"), rank),
        *([(Column("Host", "text"), lambda each: clip(each.host or "", 60))] if run.hosts else []),
        (Column("PID", "number spare"), lambda each: figure(each.pid, str)),
        (Column("GPU", "number minor"), lambda each: clip(ranges(each.gpus), 30) or DASH),
        (Column("Host time", "wide"), lambda each: phase_bar(each.phases)),
        (Column("Step", "number spare"), lambda each: figure(each.step_s, estimate)),
        (Column("Util", help="Time with any kernel running"), lambda each: figure(each.util_pct, percent)),
        (Column("SM", help="SMs with work"), lambda each: figure(each.sm_active_pct, percent)),
        (Column("CPU", "number spare", "100% is one core"), lambda each: figure(each.cpu_pct, percent)),
    )
    chosen = {*map(id, sorted(job.members, key=lambda each: id(each) not in odd)[:_MOST_MEMBERS])}
    shown = [each for each in job.members if id(each) in chosen]
    return table.of(shown), phase_legend(each.phases for each in shown), left_out(job.members, _MOST_MEMBERS, "process")


def _site(op: Op) -> Content:
    return tag("span", clip(short_site(op.site), 60), title=clip(op.site, 300)) if op.site else DASH


_OPS = Table[Op](
    (Column("Time"), lambda op: tag("b", figure(op.pct, share))),
    (Column("", "meter minor"), lambda op: stacked_bar({op.phase: op.pct})),
    (Column("Phase", "text"), lambda op: swatch(op.phase)),
    (Column("Operation", "code op-name"), lambda op: tag("span", clip(op.name, 60), title=clip(op.name, 300))),
    (Column("Your line", "code"), _site),
    (Column("Code", "wide code minor"), lambda op: dim(clip(op.code or "", 200))),
)


def _ops(ops: Sequence[Op], *about: str | None) -> Content:
    if not ops:
        return None
    rest = ops[_FIRST_OPS:_MOST_OPS]
    more = tag("details", tag("summary", "Smaller ops"), _OPS.of(rest), class_="more") if rest else None
    return note(about), _OPS.of(ops[:_FIRST_OPS]), more
