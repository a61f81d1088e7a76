"""Which moment the cluster screen shows, and the screens of one of its hosts."""

from collections import deque
from collections.abc import Sequence

from msgspec.structs import replace

from mltop.model.history import MOST_SNAPSHOTS
from mltop.model.snapshot import Round, Snapshot
from mltop.tui.playback import Arrival, Outage, Playback
from mltop.views.cluster.summary import ClusterSummary

_MOST_CELLS = 40_000  # in all the summaries that can be stepped to
_TEARDOWN_S = 45  # a launcher gives its ranks 30 s to end
_MOST_OF_HOST = 120  # decoded snapshots share no strings, and take half a megabyte for 8 ranks


class ClusterPlayback(Playback):
    """Its history is of the hosts as one. It holds no host's own past."""

    def __init__(self) -> None:
        super().__init__()
        self._round: Round = ()
        self._summaries: deque[ClusterSummary] = deque(maxlen=MOST_SNAPSHOTS)
        self._held: Sequence[ClusterSummary] = ()  # while paused
        self._intact: tuple[Round, ClusterSummary] | None = None

    @property
    def summary(self) -> ClusterSummary | None:
        if self.paused:
            return self._held[len(self.history.snapshots) - len(self.whole.snapshots) - 1]
        return self._summaries[-1] if self._summaries else None

    def receive(self, arrivals: Sequence[Arrival]) -> None:
        for snapshots, summary in arrivals:
            assert summary
            if summary.groups and summary.traffic and not (self._intact and _falls_apart(summary, self._intact[1])):
                self._intact = snapshots, summary
            self._add(snapshots, summary)

    def end(self) -> None:
        """A job's ranks exit and its hosts drop out before its end is known, so the last rounds show nothing."""
        if self._intact and not self.outage:
            snapshots, summary = self._intact
            while self._summaries and self._summaries.pop() is not summary:
                pass
            while self.live.snapshots and self.live.snapshots.pop() is not summary.merged:
                pass
            self._add(snapshots, summary)
        super().end()

    def toggle_pause(self) -> None:
        super().toggle_pause()
        self._held = tuple(self._summaries) if self.paused else ()

    def step(self, count: int) -> None:
        earliest = len(self.whole.snapshots) - len(self._held) + 1
        super().step(max(count, earliest - len(self.history.snapshots)))

    def of_host(self, host: str) -> Playback:
        playback = HostPlayback(host, self)
        playback.receive([Arrival(self._round)])
        if self.outage:
            playback.end()
        return playback

    def _add(self, snapshots: Round, summary: ClusterSummary) -> None:
        self._round = snapshots
        self.live.add(summary.merged)
        self._summaries.append(summary)
        while len(self._summaries) > max(_MOST_CELLS // summary.cell_count, 2):
            self._summaries.popleft()


class HostPlayback(Playback):
    """Its history begins when the host is opened. While the host does not answer, its last figures stay."""

    def __init__(self, host: str, cluster: ClusterPlayback) -> None:
        super().__init__()
        self._host, self._cluster = host, cluster

    def receive(self, arrivals: Sequence[Arrival]) -> None:
        for snapshots, _ in arrivals:
            if own := next((each for each in snapshots if each.host.name == self._host), None):
                self.outage = outage_of(own)
                if own.reached or not self.live.snapshots:
                    self.live.add(with_findings_elsewhere(own, snapshots))
        while len(self.live.snapshots) > _MOST_OF_HOST:
            self.live.snapshots.popleft()

    def of_host(self, host: str) -> Playback:
        return self._cluster.of_host(host)


def _falls_apart(summary: ClusterSummary, intact: ClusterSummary) -> bool:
    """Ranks or hosts have only just gone."""
    fewer = summary.cell_count < intact.cell_count or len(summary.traffic) < len(intact.traffic)
    return fewer and (summary.merged.time - intact.merged.time).total_seconds() < _TEARDOWN_S


def outage_of(snapshot: Snapshot) -> Outage | None:
    if snapshot.reached or (transport := snapshot.source("transport")) is None:
        return None
    return Outage("NO ANSWER", f"{snapshot.host.name}: {transport.detail or transport.state}")


def with_findings_elsewhere(own: Snapshot, snapshots: Round) -> Snapshot:
    """A host that only waits for another would seem healthy. Another host's PIDs and devices mean nothing here."""
    elsewhere = [
        replace(finding, pids=(), gpus=(), links=())
        for snapshot in snapshots
        for finding in snapshot.findings
        if finding.hosts and finding.host != own.host.name
    ]
    return replace(own, findings=tuple(sorted([*own.findings, *elsewhere], key=lambda each: -each.seriousness)))
