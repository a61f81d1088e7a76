"""Where each release of PyTorch keeps what is read. `tools/recorder_layouts.py` generates layouts.json."""

import functools
from pathlib import Path

import msgspec


class Layout(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Offsets in bytes, in `c10d::FlightRecorder`, in its `Entry` and in `torch::CapturedTraceback`."""

    releases: tuple[str, ...]
    machine: str
    enabled: int
    entries: int
    capacity: int
    next_slot: int
    next_id: int
    epoch: int | None = None  # in the releases whose recorder can be reset
    groups: int
    entry_size: int
    entry_id: int
    entry_epoch: int | None = None
    entry_group: int
    entry_collective_number: int
    entry_p2p_number: int
    entry_name: int
    entry_traceback: int
    entry_end_event: int
    entry_created: int
    entry_timeout: int
    entry_p2p: int
    entry_completed: int
    entry_input_dims: int
    entry_input_dtypes: int
    entry_output_dims: int
    entry_output_dtypes: int
    entry_sizes: int
    entry_thread: int
    entry_retired: int
    traceback_frames: int


class Table(msgspec.Struct, frozen=True):
    layouts: tuple[Layout, ...]
    dtypes: tuple[str, ...]  # by their numbers, which are the same in all releases

    @property
    def advice(self) -> str:
        oldest, newest = self.layouts[0].releases[0], self.layouts[-1].releases[-1]
        return f"Use a wheel of PyTorch {oldest} to {newest}, or a newer mltop."


@functools.cache
def table() -> Table:
    return msgspec.json.decode(Path(__file__).with_name("layouts.json").read_bytes(), type=Table)
