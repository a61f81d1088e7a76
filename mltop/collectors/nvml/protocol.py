"""The messages between the collector and its child, each one packet of JSON on a socket that is the child's stdin."""

from mltop.model.gpu import Gpu
from mltop.model.readings import Gap, GpuReading
from mltop.model.record import Record

# Every NVML call runs in a frame with this prefix and the call's name, so a crash dump tells which one it was.
CALL_FRAME = "nvml-call:"

MAX_MESSAGE_BYTES = 2**18  # above what the kernel sends at once, which is some 1,800 processes on one GPU


class Request(Record, frozen=True):
    indices: tuple[int, ...]
    avoid: frozenset[str]


class Started(Record, frozen=True, tag=True):
    gpu_count: int


class StartFailed(Record, frozen=True, tag=True):
    """NVML did not start, and the child is about to exit."""

    gap: Gap


class Identified(Record, frozen=True, tag=True):
    """A GPU's identity. It precedes the first answer, so that the GPU has a name even if that never comes."""

    gpu: Gpu


class Answer(Record, frozen=True, tag=True):
    reading: GpuReading
    new_xids: tuple[int, ...] | None  # the new Xid codes, or None if the driver does not report them


Reply = Started | StartFailed | Identified | Answer
