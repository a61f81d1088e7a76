"""What a run of the kit found, and how that reads in words."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

State = Literal["passed", "failed", "skipped", "timed out", "interrupted", "not run"]
_HEADLINES = {
    "real": "Measured on a REAL GPU",
    "simulated": "SIMULATED: a rehearsal on stand-ins, which says nothing about real hardware",
    "unknown": "No GPU was identified",
}


@dataclass(frozen=True)
class Check:
    claim: str  # what should be true
    state: Literal["passed", "failed", "skipped"]
    seen: str  # what was measured, or why nothing was


def check(claim: str, holds: object, seen: object) -> Check:
    return Check(claim, "passed" if holds else "failed", str(seen))


def skip(claim: str, reason: str) -> Check:
    return Check(claim, "skipped", reason)


def check_range(claim: str, value: object, low: float, high: float) -> Check:
    """A figure that is unknown, or an error in its place, fails."""
    if not isinstance(value, int | float):
        return check(claim, False, "unknown" if value is None else value)
    return check(claim, low <= value <= high, f"{number(value)}, expected {number(low)} to {number(high)}")


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


@dataclass
class CaseResult:
    name: str
    about: str
    state: State
    detail: str = ""  # why it did not run to its end
    seconds: float = 0
    checks: list[Check] = field(default_factory=list)


@dataclass
class Results:
    """The content of `results.json`."""

    started: str
    kit: dict[str, Any]  # the manifest of the build
    hardware: Literal["real", "simulated", "unknown"] = "unknown"
    machine: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0
    warnings: list[str] = field(default_factory=list)
    cases: list[CaseResult] = field(default_factory=list)


def describe_case(case: CaseResult, *, every_check: bool) -> str:
    """Return a line for the case, and one for each of its checks, or only for those that failed."""
    lines = [f"{case.state.upper():<11} {case.name} ({case.seconds:.0f} s): {case.about}"]
    if case.detail:
        lines.append(f"    {case.detail}")
    shown = [each for each in case.checks if every_check or each.state == "failed"]
    return "\n".join([*lines, *(f"    {each.state:<7} {each.claim}: {each.seen}" for each in shown)])


def describe_totals(results: Results) -> str:
    cases = Counter(case.state for case in results.cases)
    checks = Counter(each.state for case in results.cases for each in case.checks)
    lines = [
        f"{_HEADLINES[results.hardware]}.",
        *(f"Warning: {warning}" for warning in results.warnings),
        f"Cases: {_counts(cases)}. Checks: {_counts(checks)}. It took {results.seconds:.0f} s.",
    ]
    return "\n".join(lines)


def describe(results: Results) -> str:
    """Return the content of `results.txt`."""
    facts = {"started": results.started, "commit": results.kit.get("commit"), **results.machine}
    parts = [
        describe_totals(results),
        "\n".join(f"{name}: {value}" for name, value in facts.items()),
        *(describe_case(case, every_check=True) for case in results.cases),
    ]
    return "\n\n".join(parts) + "\n"


def _counts(states: Counter[Any]) -> str:
    return ", ".join(f"{count} {state}" for state, count in states.most_common()) or "none"
