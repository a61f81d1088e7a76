"""`idle_allocation`: GPU memory that is held while nothing runs."""

from collections.abc import Iterator

from mltop.diagnosis.activity import current_op, is_idle, is_orphan
from mltop.diagnosis.device import IDLE_PCT, figure, measure
from mltop.diagnosis.stalls import SHORTEST_S
from mltop.diagnosis.team import Scene, Suspect, Team
from mltop.diagnosis.words import at, name, subject
from mltop.model.units import GIB, numbered, size

_LEAST_HELD_BYTES = GIB // 2  # more than a bare context


def check_idle_allocation(scene: Scene) -> Iterator[Suspect]:
    for team in scene.examined:
        devices = [
            device for each in team.members if (device := team.device(each, scene.window_s)) and not device.assumed
        ]
        held = sum(use.memory_bytes or 0 for each in team.members for use in each.gpus)
        if held < _LEAST_HELD_BYTES or team.watched_s < SHORTEST_S or not devices:
            continue
        if any(device.idle_pct is None or device.idle_pct < 100 - IDLE_PCT / 2 for device in devices):
            continue
        asleep = all((team.mean(each, "cpu_pct") or 0) < 2 and not current_op(each) for each in team.members)
        if any(is_orphan(scene, each) for each in team.members):
            continue
        if asleep or all(is_idle(team, each) for each in team.members):
            yield _report_idle(team, held)
    yield from _orphans(scene)


def _report_idle(team: Team, held: int) -> Suspect:
    members, op = team.members, current_op(team.members[0])
    gpus = numbered("GPU", (use.index for each in members for use in each.gpus))
    summary = f"{subject(members, 'holds', 'hold')} {size(held)} on {gpus} while idle{at(op)}."
    advice = "That is usual for a server or an open notebook. If nobody needs it, ending it frees the memory."
    watched_s = min(team.watched_s, team.scene.window_s)
    evidence = [*figure("GPU memory held", held, "bytes"), *figure("idle for at least", watched_s, "s")]
    return team.suspect("idle_allocation", "info", summary, advice, evidence, members, op, watched_s)


def _orphans(scene: Scene) -> Iterator[Suspect]:
    """A forked worker keeps the GPU open, so the driver goes on listing its dead parent."""
    orphans = [each for each in scene.snapshot.processes if is_orphan(scene, each)]
    gpus, held = [], 0
    for gpu in scene.snapshot.gpus:
        series = scene.past.gpus.get((gpu.key, None))
        own = sum(use.memory_bytes or 0 for each in orphans for use in each.gpus if use.index == gpu.index)
        unclaimed = own + (gpu.memory_unattributed_bytes or 0) * bool(gpu.unresolved_pids or not gpu.pids)
        # In a container, a running job's memory has no visible owner either.
        if series and series.span_s >= SHORTEST_S and unclaimed >= GIB:
            util_pct = measure([gpu], [series], scene.window_s).util_pct
            if own or (util_pct is not None and util_pct < IDLE_PCT / 2):
                gpus.append(gpu)
                held += unclaimed
    if not gpus or (scene.attached and not orphans and any(each.gpus for each in scene.snapshot.processes)):
        return
    where = f"{size(held)} on {numbered('GPU', (gpu.index for gpu in gpus))}"
    if orphans:
        summary = f"{where} is still held by {name(orphans)}, left behind by a process that has died."
        advice = f"To free it, run: kill {' '.join(str(each.pid) for each in orphans)}"
    else:
        summary = f"{where} is held by no visible process, and nothing runs there."
        advice = "Its owner died and left children, or is outside this container. On the host: fuser -v /dev/nvidia*"
    yield scene.suspect(
        "idle_allocation",
        "orphans",
        "warning" if orphans else "info",
        summary,
        advice,
        figure("GPU memory held", held, "bytes"),
        seen_s=SHORTEST_S,
        processes=orphans,
        gpus=(gpu.index for gpu in gpus),
    )
