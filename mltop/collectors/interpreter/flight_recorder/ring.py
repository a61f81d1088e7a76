"""One flight recorder: a ring of entries that the job writes while it is read. Any method may raise `Unreadable`."""

import itertools
import math
import platform
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mltop.collectors.interpreter.flight_recorder.containers import (
    STRING_BYTES,
    Copy,
    map_items,
    map_size,
    string,
    vector,
)
from mltop.collectors.interpreter.flight_recorder.entries import EntryDecoder, State
from mltop.collectors.interpreter.flight_recorder.layout import Layout, table
from mltop.collectors.interpreter.interpreter import Interpreter
from mltop.collectors.interpreter.memory import Memory, Unreadable
from mltop.model.flight_recorder import Entry, RecordedGroup, RecorderReading

MOST_ENTRIES = 2000  # in one reading
_ENTRIES_PER_READ = 256
_STILL_S = 2.0
_GROUPS_S = 10.0  # a group that is made anew keeps its name


class RecorderOff(Exception):
    """The recorder has no room for entries."""


class _Head(NamedTuple):
    slots: int  # the address of the first
    capacity: int
    epoch: int  # counts the resets, each of which begins the ids anew
    first_slot: int  # of id 0
    next_id: int

    @property
    def oldest_id(self) -> int:
        """The slot of the one before it may be half overwritten."""
        return max(self.next_id - self.capacity + 1, 0)


class Ring:
    def __init__(self, memory: Memory, address: int, backend: str, layout: Layout, *, cuda_events: bool) -> None:
        self._memory, self._address, self.backend, self._layout = memory, address, backend, layout
        self._cuda_events = cuda_events
        self._decoder = EntryDecoder(memory, layout)
        self._head: _Head | None = None  # at the last reading
        self._moved_at = -math.inf
        self._gap_before = 0  # the id after the last entry that was passed over
        self.has_retired = False
        self._pending: dict[int, Entry] = {}
        self._groups: tuple[RecordedGroup, ...] | None = None
        self._listed: dict[tuple[str, str, bytes], RecordedGroup] = {}
        self._listed_at, self._listed_count = -math.inf, 0

    @classmethod
    def fitting(cls, memory: Memory, address: int, backend: str, *, cuda_events: bool) -> "Ring":
        """Return the ring in the first known layout that fits its head, its groups and its newest entries."""
        for layout in (each for each in table().layouts if each.machine == platform.machine()):
            ring = cls(memory, address, backend, layout, cuda_events=cuda_events)
            try:
                ring.read(None, 2, may_fill=False)
            except Unreadable:
                continue
            return cls(memory, address, backend, layout, cuda_events=cuda_events)
        raise Unreadable

    def read(self, python: Interpreter | None, most: int, *, may_fill: bool = True) -> RecorderReading:
        """Return what is new, but only the `most` newest entries of it. A failed read changes nothing.

        With `may_fill`, start anew with all entries at the first reading, and when the ring stands still after a gap.
        """
        read_at, now, head, before = time.time(), time.monotonic(), self._read_head(), self._head
        oldest = max(head.oldest_id, head.next_id - MOST_ENTRIES)
        reset = not before or head.epoch != before.epoch or head.next_id < before.next_id
        moved = reset or not before or head.next_id != before.next_id
        fill = may_fill and (reset or (not moved and self._gap_before > oldest and now > self._moved_at + _STILL_S))
        restarted = reset or fill
        expected, pending = (0, {}) if restarted or not before else (before.next_id, self._pending)
        ids = range(oldest if fill else max(oldest, expected, head.next_id - most), head.next_id)
        self._decoder.begin(python)
        found = self._read_entries(head, [*(each for each in pending if each >= oldest), *ids], pending)
        after = self._read_head()
        if (after.slots, after.epoch) != (head.slots, head.epoch):
            raise Unreadable
        found = {key: each for key, each in found.items() if key >= after.oldest_id}
        first = next((key + 1 for key in reversed(ids) if key not in found), ids.start)
        if ids and first == ids.stop > after.oldest_id:  # the newest is neither torn nor readable
            raise Unreadable
        groups = self._read_groups(now)
        entries = self._settle([each for key, each in found.items() if key >= first or key in pending], read_at)
        # So many calls later, one that was overwritten while it was pending has ended.
        lost = [each._replace(pending=False) for key, each in pending.items() if key < max(oldest, after.oldest_id)]
        changed, self._groups = restarted or groups != self._groups, groups
        self._head, self._moved_at = head, now if moved else self._moved_at
        self._gap_before = 0 if fill else first if first > expected else self._gap_before
        self._pending = {each.id: each for each in entries if each.pending}
        return RecorderReading(
            backend=self.backend,
            read_at=read_at,
            groups=groups if changed else None,
            entries=(*lost, *(each for each in entries if each.id >= first or not each.pending)),
            after_gap=first > expected,
            restarted=restarted,
        )

    def _read_head(self) -> _Head:
        layout = self._layout
        head = Copy(self._address, self._memory.read(self._address, layout.groups))
        slots, end = head.word(layout.entries), head.word(layout.entries + 8)
        capacity, next_slot, next_id = map(head.word, (layout.capacity, layout.next_slot, layout.next_id))
        if not head.data[layout.enabled] and not slots and not capacity:
            raise RecorderOff
        epoch, (count, rest) = head.word(layout.epoch) if layout.epoch else 0, divmod(end - slots, layout.entry_size)
        if head.data[layout.enabled] != 1 or rest or not capacity or next_slot > capacity:
            raise Unreadable
        if not min(next_id, capacity) <= count <= capacity:
            raise Unreadable
        return _Head(slots, capacity, epoch, (next_slot - next_id) % capacity if epoch else 0, next_id)

    def _read_entries(self, head: _Head, ids: list[int], known: dict[int, Entry]) -> dict[int, tuple[Entry, State]]:
        """Return those that are not torn."""
        layout, decoder, found = self._layout, self._decoder, {}
        for key, copy in self._copies(head, ids):
            epoch = copy.word(layout.entry_epoch) if layout.entry_epoch else 0
            if (copy.word(layout.entry_id), epoch) == (key, head.epoch):
                try:
                    found[key] = known.get(key) or decoder.entry(copy), decoder.state(copy)
                except Unreadable:
                    continue
        return found

    def _copies(self, head: _Head, ids: Sequence[int]) -> Iterator[tuple[int, Copy]]:
        """Yield each id with a copy of its slot. Slots that lie near one another are read at once."""
        size = self._layout.entry_size

        def block(key: int) -> tuple[int, int]:
            lap, slot = divmod(head.first_slot + key, head.capacity)
            return lap, slot // _ENTRIES_PER_READ

        for _, keys in itertools.groupby(ids, block):
            run = list(keys)
            start = head.slots + (head.first_slot + run[0]) % head.capacity * size
            data = self._memory.read(start, (run[-1] - run[0] + 1) * size)
            for key in run:
                at = (key - run[0]) * size
                yield key, Copy(start + at, data[at : at + size])

    def _settle(self, found: list[tuple[Entry, State]], now: float) -> list[Entry]:
        """Return the entries, each marked if it has ended."""
        settled, following = [], dict[str, Entry]()
        for entry, state in reversed(found):
            if state.retired or state.completed_at:
                # One that timed out is retired too, and may count as completed once it is aborted.
                self.has_retired, was_pending = True, self._pending.get(entry.id) == entry
                noticed_at = state.completed_at or (now if was_pending else entry.issued_at)
                timed_out = 0 < state.timeout_s <= noticed_at - entry.issued_at
                if not timed_out and (state.completed_at or not self._cuda_events):
                    entry = Entry(*entry[:6], False, state.completed_at)
            elif self._cuda_events and not state.has_event and (batch := following.get(entry.group)):
                # The calls of a batch are never retired. They end with the batch's own entry, which follows them.
                entry = entry._replace(pending=batch.pending, ended_at=batch.ended_at)
            following[entry.group] = entry
            settled.append(entry)
        return settled[::-1]

    def _read_groups(self, now: float) -> tuple[RecordedGroup, ...]:
        memory, address = self._memory, self._address + self._layout.groups
        if (count := map_size(memory, address)) != self._listed_count or now > self._listed_at + _GROUPS_S:
            listed = {}
            for item in map_items(memory, address, 2 * STRING_BYTES + 16):
                name, description = string(memory, item, STRING_BYTES), string(memory, item, 0)
                key = name, description, item.data[2 * STRING_BYTES :]
                listed[key] = self._listed.get(key) or RecordedGroup(name, description, self._read_ranks(item))
            self._listed, self._listed_at, self._listed_count = listed, now, count
        # Up to 2.15, gloo lists each of its groups under the empty name, in place of the one before.
        groups = {each.name: each for each in self._listed.values() if each.name}
        for name, description in self._decoder.descriptions.items():
            groups[name] = RecordedGroup(name, description, groups[name].ranks if name in groups else ())
        return tuple(groups.values())

    def _read_ranks(self, item: Copy) -> tuple[int, ...]:
        ranks = vector(self._memory, item, 2 * STRING_BYTES)
        if len(ranks) % 8:
            raise Unreadable
        return tuple(memoryview(ranks).cast("Q"))
