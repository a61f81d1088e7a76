"""One flight recorder's latest entries, kept up to date from its readings."""

import itertools

from mltop.model.flight_recorder import Entry, RecordedGroup, RecorderReading

MOST_ENTRIES = 2000


class CollectiveLog:
    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.read_at = 0.0
        self.groups: dict[str, RecordedGroup] = {}
        self.entries: dict[int, Entry] = {}  # by id, oldest first, and without a gap
        self.pending: dict[int, Entry] = {}  # likewise, but also from before a gap
        # By group. These outlast the entries.
        self.last_collective: dict[str, Entry] = {}
        self.issued_at: dict[str, float] = {}
        self.ended_at: dict[str, float] = {}
        self.revision = 0  # changes with any entry
        self._last: Entry | None = None

    def add(self, reading: RecorderReading) -> None:
        self.read_at = reading.read_at
        self.revision += bool(reading.entries)
        if reading.groups is not None:
            self.groups = {each.name: each for each in reading.groups}
        if reading.after_gap:
            self.entries.clear()
        for entry in reading.entries:
            if self._last is None or entry.id > self._last.id:
                self._append(entry)
            elif not entry.pending and entry.id in self.pending:
                del self.pending[entry.id]
                self.ended_at[entry.group] = entry.ended_at or reading.read_at
                if entry.id in self.entries:
                    self.entries[entry.id] = entry
        for kept in (self.entries, self.pending):
            for oldest in list(itertools.islice(kept, max(len(kept) - MOST_ENTRIES, 0))):
                del kept[oldest]

    def _append(self, entry: Entry) -> None:
        last, self._last = self._last, entry
        # A batch of calls is followed by an entry for the batch, which says nothing more.
        if entry.op.name.endswith(":coalesced") and last and last.group == entry.group:
            return
        self.entries[entry.id], self.issued_at[entry.group] = entry, entry.issued_at
        if entry.pending:
            self.pending[entry.id] = entry
        elif entry.ended_at:
            self.ended_at[entry.group] = entry.ended_at
        if not entry.p2p:
            self.last_collective[entry.group] = entry
