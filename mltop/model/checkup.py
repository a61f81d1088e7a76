"""What `mltop doctor` finds."""

from mltop.model.record import Record


class Check(Record, frozen=True):
    name: str
    state: str  # a source's states, `differs`, `fault`, `warning`, or `info` for a plain fact
    detail: str


class Checkup(Record, frozen=True, kw_only=True):
    schema: int = 1
    versions: tuple[Check, ...]
    sources: tuple[Check, ...]
    gpus: tuple[Check, ...]
    health: tuple[Check, ...] = ()
    attaching: tuple[Check, ...]
    cross_check: tuple[Check, ...]
