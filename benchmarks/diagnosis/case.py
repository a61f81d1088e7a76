"""What a case declares, and how `mltop why` is judged on it."""

import enum
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from tests.jobs.truth import marked_site

JOBS = Path(__file__).with_name("jobs")
# These cost the job no time yet, so `info` will do.
_HARMLESS_FOR_NOW = ("idle_allocation", "link_errors", "memory_growth")


class Setting(enum.Enum):
    CPU = "CPU"
    GLOO = "gloo"
    GPM = "simulated GPU with GPM"
    NO_GPM = "simulated GPU without GPM"
    JAX = "JAX"
    KERAS = "Keras"


class Weight(enum.Enum):
    """What a case asks of the machine, which decides what may run beside it."""

    LIGHT = enum.auto()  # on a simulated GPU, its ranks sleep instead of spinning
    ONE_CORE = enum.auto()
    TWO_CORES = enum.auto()


@dataclass(frozen=True)
class Fault:
    """The first finding that is expected. Whatever is None may be anything."""

    kind: str
    mark: str | None = None  # of the job's line
    _: KW_ONLY
    ranks: list[int] | None = None
    gpus: list[int] | None = None
    links: list[str] | None = None


@dataclass(frozen=True)
class Case:
    topic: str
    setting: Setting
    weight: Weight
    command: str  # a file in jobs/, and its arguments
    fault: Fault | None = None
    _: KW_ONLY
    ranks: int = 1  # the processes to start
    nodes: int = 1  # all but the first exist only in the simulated GPUs' collectives
    device: dict = field(default_factory=dict)  # for SimulatedNode
    before: Callable | None = None  # given the stage before the job starts,
    then: Callable | None = None  # once it runs,
    during: Callable | None = None  # and, with the seconds so far, again and again while mltop watches
    duration_s: int = 10

    @property
    def name(self) -> str:
        kind = self.fault.kind if self.fault else "healthy"
        return f"{kind}.{self.topic}.{self.setting.name.lower()}"

    @property
    def expected(self) -> dict | None:
        """Fields of the first finding."""
        if not (fault := self.fault):
            return None
        site = fault.mark and marked_site(JOBS / self.command.split()[0], fault.mark)
        fields = {"kind": fault.kind, "site": site, "ranks": fault.ranks, "gpus": fault.gpus, "links": fault.links}
        return {name: value for name, value in fields.items() if value is not None}

    def miss(self, findings: list[dict]) -> str | None:
        """What is wrong with these findings, if anything."""
        if not (expected := self.expected):
            return "; ".join(_describe(each) for each in findings if each["severity"] != "info") or None
        if not findings:
            return "no finding"
        first = findings[0]
        if first["kind"] != expected["kind"]:
            return _describe(first)
        wrong = [f"{name} {first[name]} instead of {value}" for name, value in expected.items() if first[name] != value]
        if first["severity"] == "info" and first["kind"] not in _HARMLESS_FOR_NOW:
            wrong.append("only `info`")
        return ", ".join(wrong).replace(f"{JOBS}/", "") or None


def _describe(finding: dict) -> str:
    return f"{finding['severity']} `{finding['kind']}`: {finding['summary']}"
