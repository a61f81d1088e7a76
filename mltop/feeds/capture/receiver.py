"""Receives one host's part of a capture, at the hub."""

import time
from collections.abc import Iterator

from msgspec.structs import replace

from mltop.feeds.capture.chunks import Extent, Spool, unpack
from mltop.feeds.capture.validation import read_summary
from mltop.feeds.cluster.protocol import CHUNK_BYTES, Armed, CaptureReply, Chunk, Finished
from mltop.model.capture import CapturedProcess

_MOST_PROCESSES = 4096
_MOST_SUMMARY_BYTES, _MOST_SENT_BYTES = 2**27, 2**36  # for all of a host's processes
_LONGEST_DETAIL = 4000


class CaptureReceiver:
    """Puts a host's chunks together, and checks them. Traces are expected only if there is a `spool`."""

    def __init__(self, name: str, spool: Spool | None) -> None:
        self.name, self._spool = name, spool
        self.armed: Armed | None = None
        self.ended = False
        self.heard_at = time.monotonic()
        self.problems: list[str] = []  # why traces are missing
        self._failure: CapturedProcess | None = None
        self._processes: list[CapturedProcess] = []
        self._traces: dict[int, list[Extent]] = {}
        self._serial = self._summary_bytes = 0
        self._summary = bytearray()
        self._extents: list[Extent] = []

    def take(self, reply: CaptureReply) -> None:
        if self.ended:
            return
        self.heard_at = time.monotonic()
        try:
            if isinstance(reply, Armed):
                if self.armed or not 0 <= reply.ready <= reply.asked <= _MOST_PROCESSES or not reply.asked:
                    raise ValueError("its count of processes is wrong")
                self.armed = reply
            elif isinstance(reply, Chunk):
                self._take_chunk(reply)
            else:
                self._finish(reply)
        except ValueError as error:
            self.fail("failed", f"What it sent is of no use: {error}.")
        except OSError as error:
            self.fail("failed", f"They cannot be stored on this machine: {error.strerror}.")

    def fail(self, state: str, detail: str) -> None:
        """End the host's part with an error. Processes that have arrived whole are kept."""
        if self.ended:
            return
        self.ended, self._summary, detail = True, bytearray(), detail[:_LONGEST_DETAIL]
        if not self._has_all_figures:
            self._failure = CapturedProcess(host=self.name, state=state, detail=detail)
        if self._lacks_traces:
            self.problems.append(f"traces of {self.name} are missing. {detail}")

    def results(self) -> Iterator[tuple[CapturedProcess, Iterator[bytes] | None]]:
        """Yield each process and its trace, which can be read while the spool is open."""
        for index, process in enumerate(self._processes):
            yield process, self._spool.read(self._traces[index]) if self._spool and index in self._traces else None
        if self._failure:
            yield self._failure, None

    @property
    def _has_all_figures(self) -> bool:
        return self.armed is not None and len(self._processes) == self.armed.asked

    @property
    def _lacks_traces(self) -> bool:
        captured = {index for index, each in enumerate(self._processes) if each.state == "ok"}
        return bool(self._spool and captured - self._traces.keys())

    def _finish(self, finished: Finished) -> None:
        if finished.detail:
            self.fail("unavailable" if finished.state == "unavailable" else "failed", finished.detail)
        elif not self._has_all_figures or self._lacks_traces:
            raise ValueError("a piece is missing")
        self.ended = True

    def _take_chunk(self, chunk: Chunk) -> None:
        data = unpack(chunk.data)
        if not self.armed or chunk.serial != self._serial or not (chunk.last or len(data) == CHUNK_BYTES):
            raise ValueError("a piece is missing")
        self._serial += 1
        if self._serial * CHUNK_BYTES > _MOST_SENT_BYTES:
            raise ValueError("it has no end")
        if chunk.trace:
            self._add_to_trace(chunk)
        else:
            self._add_to_summary(data, last=chunk.last)

    def _add_to_summary(self, data: bytes, *, last: bool) -> None:
        self._summary += data
        self._summary_bytes += len(data)
        if self._has_all_figures or self._summary_bytes > _MOST_SUMMARY_BYTES:
            raise ValueError("its figures are too many")
        if last:
            process, self._summary = read_summary(self._summary), bytearray()
            if any(each.pid == process.pid for each in self._processes):
                raise ValueError("a process comes twice")
            self._processes.append(replace(process, host=self.name, trace=None))

    def _add_to_trace(self, chunk: Chunk) -> None:
        if not (self._spool and 0 <= chunk.index < len(self._processes)) or chunk.index in self._traces:
            raise ValueError("a trace was not asked for")
        self._extents.append(self._spool.add(chunk.data))
        if chunk.last:
            self._traces[chunk.index], self._extents = self._extents, []
