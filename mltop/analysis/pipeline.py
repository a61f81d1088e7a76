"""Turns one host's readings into its snapshot."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from msgspec.structs import replace

from mltop.analysis.assembler import Assembler
from mltop.analysis.collectives.tracker import CollectiveTracker
from mltop.analysis.jobs.attachment import Attachment
from mltop.analysis.jobs.calls import find_callees, with_calls
from mltop.analysis.jobs.rendezvous import with_rendezvous
from mltop.analysis.network.nccl.tracker import NcclTracker
from mltop.analysis.network.per_step import StepTraffic
from mltop.analysis.profile.origins import Origins
from mltop.analysis.profile.ruleset import load_ruleset
from mltop.analysis.selection import PipelineOptions, check_gpus, select, with_peers
from mltop.model.process import ProcessKey
from mltop.model.profile import LIVE_WINDOW_S
from mltop.model.readings import ConnectionReading, Readings, SourceLines
from mltop.model.snapshot import Snapshot

if TYPE_CHECKING:
    from mltop.analysis.profile.profiles import Profiles


class Pipeline:
    """The analysis of one host. It has two steps, because the listed processes decide what is sampled.

    In each tick, call `assemble`, add new samples to `profiles`, `collectives` and `nccl`, and call `complete`.
    """

    def __init__(self, options: PipelineOptions) -> None:
        self.ruleset = load_ruleset(options.rule_files)
        self.attachment = Attachment(options.pids)
        self.assembler = Assembler(self.ruleset, self.attachment, options.slurm)
        self.nccl = NcclTracker()
        self.collectives = CollectiveTracker(Origins(self.ruleset))
        self.profiles: Profiles | None = None
        if options.stacks:
            from mltop.analysis.profile import profiles

            self.profiles = profiles.Profiles(self.ruleset, timeline=options.timeline)
        self.window_s: float = LIVE_WINDOW_S  # of the profiles; any thread may set it
        self.now = 0.0  # the monotonic time of the latest readings
        self._options = options
        self._connections: Mapping[ProcessKey, ConnectionReading] = {}
        self._step_traffic = StepTraffic()
        self._callers: set[int] = set()  # that have been seen to wait for a call

    def assemble(self, readings: Readings) -> Snapshot:
        """Return a snapshot of the selected GPUs and processes, without profiles. Raises SelectionError."""
        snapshot = self.assembler.assemble(readings, self.profiles.default_groups if self.profiles else {})
        options, self.now, self._connections = self._options, readings.now, readings.connections
        if not snapshot.interval_s:
            check_gpus(snapshot, options.selection)
        if self.profiles:
            self.profiles.set_window(self.window_s)
        pids: Collection[int] = self.attachment.members
        if options.thorough:
            pids = with_peers(snapshot, pids, self.profiles.rendezvous if self.profiles else ())
            pids |= {each.pid for each in find_callees(self._callers, snapshot.processes, self._connections)}
        return select(snapshot, options.selection, pids if options.only_attached else None)

    def add_profiles(self, snapshot: Snapshot, lines: Mapping[ProcessKey, SourceLines]) -> Snapshot:
        """Return the snapshot with what was read from its processes: profiles, progress and collectives."""
        snapshot = self.collectives.attach(snapshot, lines)
        if not self.profiles:
            return snapshot
        snapshot = self.profiles.attach(snapshot, lines, self.now)
        self.profiles.want_lines(self.collectives.wanted_lines())
        known = self.profiles.rendezvous, self.profiles.default_groups, self._connections
        processes = with_calls([with_rendezvous(each, *known) for each in snapshot.processes], self._connections)
        self._callers = {each.pid for each in processes if each.wait or each.pid in self._callers}
        return replace(snapshot, processes=processes)

    def complete(
        self,
        snapshot: Snapshot,
        lines: Mapping[ProcessKey, SourceLines],
        gpu_mapped: Mapping[ProcessKey, bool | None] | None = None,
    ) -> Snapshot:
        """Return an assembled snapshot with its profiles, bytes per step and NCCL figures."""
        snapshot = self._step_traffic.attach(self.add_profiles(snapshot, lines))
        return replace(snapshot, processes=self.nccl.attach(snapshot, gpu_mapped or {}))
