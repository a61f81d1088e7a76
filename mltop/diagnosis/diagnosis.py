"""Puts findings into each snapshot."""

from msgspec.structs import replace

from mltop.diagnosis import (
    communication,
    cores,
    fallback,
    gpus,
    idle,
    links,
    memory,
    phases,
    stalls,
    stragglers,
    underuse,
)
from mltop.diagnosis.cluster.facts import Facts, gather_facts
from mltop.diagnosis.past import Past
from mltop.diagnosis.ranking import rank_findings
from mltop.diagnosis.steadiness import Steadiness
from mltop.diagnosis.team import Scene, Suspect
from mltop.diagnosis.turns import Turns
from mltop.diagnosis.unchecked import Gaps
from mltop.model.process import Process
from mltop.model.snapshot import Snapshot

WINDOW_S = 10
_OF_HOST = (gpus.check_gpus, links.check_links, memory.check_memory_growth, idle.check_idle_allocation)
_OF_TEAM = (
    stalls.check_rank_lost,
    stalls.check_stalled,
    cores.check_cpu_starved,
    stragglers.check_straggler,
    phases.check_input_bound,
    phases.check_checkpoint_bound,
    phases.check_logging_bound,
    phases.check_recompiling,
    communication.check_communication,
    fallback.check_tcp_fallback,
    underuse.check_host_bound,
    underuse.check_low_sm_activity,
)


class Diagnosis:
    def __init__(
        self, window_s: float = WINDOW_S, *, steady: bool = True, attached: bool = False, joined: bool = False
    ) -> None:
        """`steady` is for a stream: a finding comes and goes only after a while. `attached` says that the snapshots
        hold only the processes that were asked for. Where it is `joined` with other hosts', there are `facts`."""
        self._window_s = window_s
        self._attached, self._joined = attached, joined
        self.facts = Facts()
        self._past = Past(window_s)
        self._steadiness = Steadiness() if steady else None
        self._turns, self._gaps = Turns(), Gaps()
        self._suspected: set[str] = set()
        self._first: Snapshot | None = None  # of a single measurement

    def attach(self, snapshot: Snapshot) -> Snapshot:
        self.note(snapshot)
        return self.judge(snapshot)

    def note(self, snapshot: Snapshot) -> None:
        self._past.add(snapshot)
        if self._steadiness is None and not (self._first and self._first.processes):
            self._first = snapshot

    def judge(self, snapshot: Snapshot) -> Snapshot:
        """For the snapshot last noted, or one that differs from it in figures only."""
        standing = self._steadiness.standing if self._steadiness else ()
        scene = Scene(snapshot, self._past, self._window_s, standing, self._attached, self._joined)
        if self._steadiness:
            scene.examined = self._turns.choose(scene.teams, self._suspected)
        suspects = found = _investigate(scene)
        if self._steadiness:
            suspects = self._steadiness.follow(found, self._past.now)
            self._suspected = {team for each in (*found, *suspects) for team in each.teams}
        if self._joined:
            self.facts = gather_facts(scene, suspects)
        return replace(
            snapshot, findings=rank_findings(suspects), unchecked=self._gaps.find(scene, suspects, self._exited(scene))
        )

    def _exited(self, scene: Scene) -> list[Process]:
        """Return the processes that a single measurement began with, and that are gone. Helpers do not count."""
        before = self._first.processes if self._first else ()
        gone = (each for each in before if each.pid not in scene.pids and each.role not in ("launcher", "loader"))
        return [each for each in gone if each.rank is not None or each.ppid not in scene.pids]


def _investigate(scene: Scene) -> list[Suspect]:
    of_host = [found for check in _OF_HOST for found in check(scene)]
    return of_host + [found for team in scene.examined for check in _OF_TEAM for found in check(team)]
