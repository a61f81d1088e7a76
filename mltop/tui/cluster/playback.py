"""Which moment the cluster screen shows, and the screens of one of its hosts."""

from collections import deque
from collections.abc import Sequence

from msgspec.structs import replace

from mltop.model.history import MOST_SNAPSHOTS
from mltop.model.snapshot import Round, Snapshot
from mltop.tui.playback import Arrival, Lapse, Playback
from mltop.views.cluster.picture import Picture

_MOST_CELLS = 40_000  # in all the pictures that can be stepped to
_TEARDOWN_S = 45  # a launcher gives its ranks 30 s to end
_MOST_OF_HOST = 120  # decoded snapshots share no strings, and take half a megabyte for 8 ranks


class ClusterPlayback(Playback):
    """Its history is of the hosts as one. It holds no host's own past."""

    def __init__(self) -> None:
        super().__init__()
        self._round: Round = ()
        self._pictures: deque[Picture] = deque(maxlen=MOST_SNAPSHOTS)
        self._held: Sequence[Picture] = ()  # while paused
        self._intact: tuple[Round, Picture] | None = None

    @property
    def picture(self) -> Picture | None:
        if self.paused:
            return self._held[len(self.history.snapshots) - len(self.whole.snapshots) - 1]
        return self._pictures[-1] if self._pictures else None

    def receive(self, arrivals: Sequence[Arrival]) -> None:
        for snapshots, picture in arrivals:
            assert picture
            if picture.groups and picture.traffic and not (self._intact and _falls_apart(picture, self._intact[1])):
                self._intact = snapshots, picture
            self._add(snapshots, picture)

    def end(self) -> None:
        """A job's ranks exit and its hosts drop out before its end is known, so the last rounds show nothing."""
        if self._intact and not self.lapse:
            snapshots, picture = self._intact
            while self._pictures and self._pictures.pop() is not picture:
                pass
            while self.live.snapshots and self.live.snapshots.pop() is not picture.whole:
                pass
            self._add(snapshots, picture)
        super().end()

    def toggle_pause(self) -> None:
        super().toggle_pause()
        self._held = tuple(self._pictures) if self.paused else ()

    def step(self, count: int) -> None:
        earliest = len(self.whole.snapshots) - len(self._held) + 1
        super().step(max(count, earliest - len(self.history.snapshots)))

    def of_host(self, host: str) -> Playback:
        playback = HostPlayback(host, self)
        playback.receive([Arrival(self._round)])
        if self.lapse:
            playback.end()
        return playback

    def _add(self, snapshots: Round, picture: Picture) -> None:
        self._round = snapshots
        self.live.add(picture.whole)
        self._pictures.append(picture)
        while len(self._pictures) > max(_MOST_CELLS // picture.cell_count, 2):
            self._pictures.popleft()


class HostPlayback(Playback):
    """Its history begins when the host is opened. While the host does not answer, its last figures stay."""

    def __init__(self, host: str, cluster: ClusterPlayback) -> None:
        super().__init__()
        self._host, self._cluster = host, cluster

    def receive(self, arrivals: Sequence[Arrival]) -> None:
        for snapshots, _ in arrivals:
            if own := next((each for each in snapshots if each.host.name == self._host), None):
                self.lapse = silence_of(own)
                if own.reached or not self.live.snapshots:
                    self.live.add(with_findings_elsewhere(own, snapshots))
        while len(self.live.snapshots) > _MOST_OF_HOST:
            self.live.snapshots.popleft()

    def of_host(self, host: str) -> Playback:
        return self._cluster.of_host(host)


def _falls_apart(picture: Picture, intact: Picture) -> bool:
    """Ranks or hosts have only just gone."""
    fewer = picture.cell_count < intact.cell_count or len(picture.traffic) < len(intact.traffic)
    return fewer and (picture.whole.time - intact.whole.time).total_seconds() < _TEARDOWN_S


def silence_of(snapshot: Snapshot) -> Lapse | None:
    if snapshot.reached or (transport := snapshot.source("transport")) is None:
        return None
    return Lapse("NO ANSWER", f"{snapshot.host.name}: {transport.detail or transport.state}")


def with_findings_elsewhere(own: Snapshot, snapshots: Round) -> Snapshot:
    """A host that only waits for another would seem healthy. Another host's PIDs and devices mean nothing here."""
    elsewhere = [
        replace(finding, pids=(), gpus=(), links=())
        for snapshot in snapshots
        for finding in snapshot.findings
        if finding.hosts and finding.host != own.host.name
    ]
    return replace(own, findings=tuple(sorted([*own.findings, *elsewhere], key=lambda each: -each.seriousness)))
