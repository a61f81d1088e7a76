"""Remote hosts, a row for each: as they are now, and over a run."""

from collections.abc import Callable, Sequence
from statistics import median
from urllib.parse import quote

from mltop.model.arithmetic import mean, total
from mltop.model.finding import SEVERITIES, Finding
from mltop.model.process import Process
from mltop.model.profile import PHASES, Profile
from mltop.model.rank_groups import role_of
from mltop.model.run import HostRun, Run
from mltop.model.snapshot import Round, Snapshot
from mltop.model.units import byte_rate, duration, estimate, percent, ranges, size
from mltop.outputs.html.markup import Content, Html, clip, tag
from mltop.outputs.html.parts import DASH, Column, Form, Table, figure, left_out, phase_bar, phase_legend, section
from mltop.recording.account.hosts import describe_absences, figures_of

_MOST_ROWS, _MOST_ABSENCES = 256, 20
_UTIL = Column("Util", help="Time with any kernel running, as the mean of its GPUs")
_SM = Column("SM", "number minor", "SMs with work, as the mean of its GPUs")
_CPU = Column("CPU", "number spare", "All CPUs together")
_RDMA, _NETWORK = Column("RDMA ↑", "number minor", "Sent"), Column("Network ↑", "number minor", "Sent")


def hosts_now(snapshots: Round) -> Content:
    """Each links to its own page."""
    worst = _worst_by_host([finding for each in snapshots for finding in each.findings])

    def name(snapshot: Snapshot) -> Content:
        host = snapshot.host.name
        return tag("a", tag("b", clip(host, 60)), href=f"?host={quote(host, safe='')}"), _flag(worst.get(host))

    figures, gpus = {id(each): figures_of(each) for each in snapshots}, any(each.gpus for each in snapshots)

    def of(column: Column, field: str, form: Form) -> tuple[Column, Callable[[Snapshot], Content]]:
        return column, lambda each: figure(figures[id(each)].get(field), form)

    table = Table[Snapshot](
        (Column("Host", "text"), name),
        (Column("Ranks", "text"), _ranks),
        (Column("Host time", "wide", "The mean of its processes. With several roles, of its workers."), _host_time),
        (Column("Step", "number spare"), _step),
        (Column("GPUs", "number minor"), lambda each: figure(len(each.gpus) if each.reached and gpus else None, str)),
        of(_UTIL, "gpus.util_pct", percent),
        of(_SM, "gpus.sm_active_pct", percent),
        (Column("GPU mem", "number minor"), _gpu_memory),
        of(_CPU, "cpu_pct", percent),
        of(_RDMA, "rdma_tx_bytes_per_s", byte_rate),
        of(_NETWORK, "network_tx_bytes_per_s", byte_rate),
    )
    odd = {*worst, *(each.host.name for each in snapshots if not each.reached)}
    shown = [snapshots[at] for at in _choose([each.host.name in odd for each in snapshots])]
    return table.of(shown), phase_legend(map(_phases, shown)), left_out(snapshots, _MOST_ROWS, "host")


def hosts_section(run: Run) -> Content:
    if not run.hosts[1:]:
        return None
    worst = _worst_by_host(run.findings)

    def absence(host: HostRun) -> Content:
        if not host.unreached_count:
            return None
        when = "never reached" if host.gpu_count is None else ("not reached for ", figure(host.unreached_s, duration))
        return tag("span", when, class_="flag warning", title=host.unreached_detail)

    table = Table[HostRun](
        (Column("Host", "text"), lambda each: (tag("b", clip(each.name, 60)), _flag(worst.get(each.name)))),
        (Column("", "wide"), absence),
        (Column("Seen", "number minor"), lambda each: figure(each.wall_s, duration)),
        (Column("GPUs", "number minor"), lambda each: figure(each.gpu_count if run.gpu_hours else None, str)),
        (_UTIL, lambda each: figure(each.util_pct, percent)),
        (_SM, lambda each: figure(each.sm_active_pct, percent)),
        (_CPU, lambda each: figure(each.cpu_pct, percent)),
        (_RDMA, lambda each: figure(each.rdma_tx_bytes_per_s, byte_rate)),
        (_NETWORK, lambda each: figure(each.network_tx_bytes_per_s, byte_rate)),
    )
    shown = [run.hosts[at] for at in _choose([each.name in worst or bool(each.unreached_count) for each in run.hosts])]
    return section("hosts", "Hosts on average", tag("div", table.of(shown), left_out(run.hosts, _MOST_ROWS, "host")))


def absences_callout(run: Run) -> Content:
    if not (sentences := describe_absences(run.hosts)):
        return None
    items = tag("ul", (tag("li", each) for each in sentences[:_MOST_ABSENCES]))
    more = left_out(sentences, _MOST_ABSENCES, "cause")
    return tag("div", tag("b", "Figures are missing"), items, more, class_="callout warning", id="absences")


def _choose(odd: Sequence[bool]) -> list[int]:
    """Where not all rows fit, the odd ones stay."""
    return sorted(sorted(range(len(odd)), key=lambda at: not odd[at])[:_MOST_ROWS])


def _worst_by_host(findings: Sequence[Finding]) -> dict[str, Finding]:
    serious = sorted((each for each in findings if each.severity != "info"), key=lambda each: each.seriousness)
    return {host: each for each in serious for host in each.hosts or (each.host,)}


def _flag(finding: Finding | None) -> Content:
    if finding is None:
        return None
    return tag("span", " ▲", class_=f"flag {SEVERITIES[finding.seriousness]}", title=clip(finding.summary, 300))


def _by_role(snapshot: Snapshot) -> dict[str, list[Process]]:
    """The workers come first, under no name. Lone processes count only on a host without ranks."""
    own = [each for each in snapshot.processes if snapshot.reached and each.role not in ("launcher", "loader")]
    roles: dict[str, list[Process]] = {}
    for process in [each for each in own if each.job] or own:
        roles.setdefault(role_of(process) or "", []).append(process)
    return dict(sorted(roles.items()))


def _profiles(snapshot: Snapshot) -> list[Profile]:
    first = next(iter(_by_role(snapshot).values()), [])
    return [each.profile for each in first if each.profile and each.profile_state == "ok"]


def _phases(snapshot: Snapshot) -> dict[str, float]:
    profiles = _profiles(snapshot)
    return {phase: mean(each.phases.get(phase, 0) for each in profiles) or 0 for phase in PHASES if profiles}


def _ranks(snapshot: Snapshot) -> Content:
    numbers = {
        role: ranges(each.rank for each in own if each.rank is not None) for role, own in _by_role(snapshot).items()
    }
    return clip(", ".join(f"{role} {text}".strip() for role, text in numbers.items() if role or text), 40) or DASH


def _host_time(snapshot: Snapshot) -> Content:
    if (transport := snapshot.source("transport")) and not snapshot.reached:
        word = "late" if transport.state == "stalled" else "not reached"
        return tag("span", word, class_="flag warning", title=transport.detail)
    return phase_bar(_phases(snapshot))


def _step(snapshot: Snapshot) -> Html:
    steps_s = [each.step_s for each in _profiles(snapshot) if each.step_s]
    return figure(median(steps_s) if steps_s else None, estimate)


def _gpu_memory(snapshot: Snapshot) -> Html:
    return figure(total(gpu.memory_used_bytes for gpu in snapshot.gpus if snapshot.reached and gpu.state == "ok"), size)
