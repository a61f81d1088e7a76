"""Where the ranks of a job that has stopped moving stand, and which of them the others wait for."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mltop.diagnosis.activity import PEER_WAITS
from mltop.diagnosis.device import BUSY_PCT, IDLE_PCT
from mltop.model.finding import Standstill
from mltop.model.process import Process
from mltop.model.profile import Op
from mltop.model.shares import MODEL, is_hook

AFTER_EXIT = (
    "The job cannot go on, and holds its resources until a timeout. Find the cause in that rank's output, or with "
    "`dmesg | grep -i 'killed process'` if memory ran out. Then restart the job."
)
_SLEEPING_CPU_PCT, _SPINNING_CPU_PCT = 5, 30
_ADVICE = {
    "data": "It waits for a batch, and nothing is loading one. Check that the storage or server with the data answers, "
    "and whether a loader worker is stuck on a lock that it inherited: multiprocessing_context='spawn' rules that out.",
    "checkpoint": "Check that the storage that it writes to answers, and is not full.",
    "compile": "No compiler is running. Look for a lock file that a killed build left in the compiler's cache.",
    "logging": "Check that whatever reads its output or receives its logs still does.",
}


class Stand(NamedTuple):
    process: Process
    op: Op | None
    gpu_util_pct: float
    waits_in: str | None
    host: str | None = None  # only where they are on several


def may_wait_for_peers(ops: Sequence[Op]) -> bool:
    return not ops or any(op.phase in (*PEER_WAITS, *MODEL, "other") for op in ops)


def group(stands: Sequence[Stand]) -> list[list[Stand]]:
    places: defaultdict[object, list[Stand]] = defaultdict(list)
    for each in stands:
        places[each.op and (each.op.name, each.op.site)].append(each)
    return list(places.values())


def find_odd(stands: Sequence[Stand]) -> list[Stand]:
    """Those that the others wait for: they launched nothing, or are in no wait for peers, or are the fewest."""

    def those(test: Callable[[Stand], object]) -> list[Stand]:
        return [each for each in stands if test(each)]

    spinning = any(each.gpu_util_pct >= BUSY_PCT for each in stands)
    smallest, *larger = sorted(group(stands), key=len)
    candidates = (
        those(lambda each: spinning and each.gpu_util_pct < IDLE_PCT),
        those(lambda each: each.op and each.op.phase not in PEER_WAITS and not _spins_for_gpu(each)),
        find_sleepers(stands),
        smallest if larger and len(smallest) < len(larger[0]) and smallest[0].op else [],
        # On a GPU, a rank can be in a collective while its host stands at any later line.
        those(lambda each: each.op and each.op.phase != "communication" and not _spins(each.process)),
    )
    return next((found for found in candidates if 0 < len(found) < len(stands)), [])


def find_sleepers(stands: Sequence[Stand]) -> list[Stand]:
    """Returns the ranks that sleep while others spin. A wait for a GPU spins, so these wait for something else."""
    spinning = any(_spins(each.process) for each in stands)
    return [each for each in stands if spinning and _sleeps(each.process)]


def _spins_for_gpu(stand: Stand) -> bool:
    """Whether the rank may be waiting for its GPU: in a launch on a full queue, or a sync that no rule knows."""
    phase = stand.op and stand.op.phase
    return _spins(stand.process) and (phase in MODEL or (phase == "other" and stand.gpu_util_pct >= BUSY_PCT))


def _spins(process: Process) -> bool:
    return process.on_gpu and (process.cpu_pct or 0) >= _SPINNING_CPU_PCT


def _sleeps(process: Process) -> bool:
    return process.cpu_pct is not None and process.cpu_pct < _SLEEPING_CPU_PCT


def list_places(stands: Sequence[Stand], odd: Sequence[Stand], host: str | None = None) -> tuple[Standstill, ...]:
    """With the PIDs of that host."""
    causes = set(map(id, odd))
    return tuple(
        Standstill(
            pids=tuple(each.process.pid for each in place if each.host == host),
            hosts=tuple(dict.fromkeys(each.host for each in place if each.host)),
            ranks=tuple(each.process.rank for each in place if each.process.rank is not None),
            op=op.name,
            site=op.site,
        )
        for place in sorted(group(stands), key=lambda place: (id(place[0]) not in causes, len(place)))
        if (op := place[0].op)
    )


def suggest_mismatch(process: Process) -> str:
    tool = " TORCH_DISTRIBUTED_DEBUG=DETAIL finds that in the next run." * ("pytorch" in process.loaded_frameworks)
    return f"Ranks may have issued different collectives, as when one has fewer batches or skips a step.{tool}"


def advise(first: Stand, op: Op | None, look: str, *, odd: bool) -> str | None:
    """None where all wait alike, for peers or for a device."""
    if first.process.state == "disk-sleep":
        place = f" ({first.waits_in})" if first.waits_in else ""
        return f"It is blocked in the kernel{place}, mostly on storage. Check its mounts, and look in dmesg."
    if op and op.phase in _ADVICE:
        return f"{_ADVICE[op.phase]} {look}"
    in_hook = op and is_hook(op) and _sleeps(first.process)
    if in_hook or (op and op.phase not in (*PEER_WAITS, *MODEL) and not _spins_for_gpu(first)):
        return f"Find out what that line waits for: a lock, a file or a server. {look}"
    if odd and op and op.phase == "communication":
        return f"It is in another collective than the others. Look for a branch that only it takes. {look}"
    if odd:
        return f"It has not joined the collective that the others are in. Look for a branch that only it takes. {look}"
    return None
