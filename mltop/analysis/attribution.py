"""A stack's phase, operation and line of user code."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from mltop.analysis.calls import name_op, without_comment
from mltop.analysis.rulebook import Rule, Rulebook
from mltop.model.profile import PHASES
from mltop.model.readings import Frame

# The innermost rule wins, except that these phases keep what is nested in them.
_ALL = frozenset(PHASES)
_KEEPS = {
    "compile": _ALL,
    "checkpoint": _ALL,
    "evaluation": _ALL,
    "logging": _ALL - {"sync", "transfer"},
    "data": frozenset({"forward", "backward", "optimizer", "compute"}),  # transforms are modules too
    "backward": frozenset({"forward"}),  # recomputation
}
_TENSOR_PHASES = ("forward", "backward", "compute")
_INSTALLED = re.compile(r"/(?:site|dist)-packages/")
_RUNTIME = re.compile(r"^<frozen |/lib(?:64)?/python\d\.\d+t?/(?!(?:site|dist)-packages/)|/bin/[^/.]+$")


class Attribution(NamedTuple):
    phase: str
    op: str
    source: str
    site: str | None
    rule: str | None


class Attributor:
    def __init__(self, rulebook: Rulebook) -> None:
        self._rulebook = rulebook
        self.attribute = functools.lru_cache(maxsize=8192)(self._attribute)
        self.is_library = functools.lru_cache(maxsize=4096)(self._is_library)
        self._frame_rules = functools.lru_cache(maxsize=8192)(self._find_frame_rules)

    def _attribute(self, stack: tuple[Frame, ...], line: str) -> Attribution:
        """`line` is the text of the innermost frame's line, or empty."""
        if not stack:
            return Attribution("other", "(no Python frames)", "frame", None, None)
        own = self._own_frame(stack)
        rule, op = self._decide(stack, without_comment(line), own)
        phase = rule.entry.phase if rule else "other"
        site = None if own is None else f"{stack[own].file}:{stack[own].line}"
        if rule and op:
            return Attribution(phase, op, "rule", site, rule.name)
        tensors = phase in _TENSOR_PHASES
        if tensors or own in (None, len(stack) - 1):
            op, frame = name_op(line, self._rulebook, tensors=tensors), stack[-1]
        else:
            frame = stack[(own or 0) + 1]  # the library function that the user called
        return Attribution(phase, op or frame.name, "line" if op else "frame", site, rule.name if rule else None)

    def _decide(self, stack: tuple[Frame, ...], line: str, own: int | None) -> tuple[Rule | None, str | None]:
        decided: Rule | None = None
        op: str | None = None
        for depth, frame in enumerate(stack):
            for rule, names in self._matches(frame, line if depth == len(stack) - 1 else None):
                entry = rule.entry
                if decided is None or not (
                    entry.fallback
                    or decided.entry.id in entry.unless_in
                    or entry.phase in _KEEPS.get(decided.entry.phase, ())
                ):
                    # Where the user's code runs inside, as a dataset does in its loader, its own line says more.
                    named = entry.op is not None and (own is None or own <= depth)
                    decided, op = rule, (entry.op or "").format_map(names) if named else None
                    break
        return decided, op

    def _matches(self, frame: Frame, leaf_line: str | None) -> Iterator[tuple[Rule, dict[str, str]]]:
        """In order of precedence, each with the names that its `op` may use."""
        function = frame.name.rpartition(".")[2]
        for rule in self._frame_rules(frame.file, function):
            names = {"function": function.strip("_")}
            if rule.line is None:
                if leaf_line is not None or not rule.entry.leaf:
                    yield rule, names
            elif leaf_line and (found := rule.line.search(leaf_line)):
                yield rule, names | found.groupdict("")

    def _find_frame_rules(self, file: str, function: str) -> list[Rule]:
        rules = [rule for rule in self._rulebook.rules if rule.function.match(function) and rule.file.match(file)]
        return sorted(rules, key=lambda rule: (rule.entry.fallback, rule.line is None))

    def _own_frame(self, stack: tuple[Frame, ...]) -> int | None:
        """The innermost frame of the user's code, or of the program's package where that is installed."""
        inward = range(len(stack) - 1, -1, -1)
        own = next((depth for depth in inward if not self.is_library(stack[depth].file)), None)
        if own is None and (program := next(filter(None, (_package(frame.file) for frame in stack)), None)):
            return next(depth for depth in inward if _package(stack[depth].file) == program)
        return own

    def _is_library(self, file: str) -> bool:
        # A framework built from source lies outside site-packages, but its rules still know its files.
        return bool(_INSTALLED.search(file) or _RUNTIME.search(file)) or any(
            rule.entry.file != "*" and rule.file.match(file) for rule in self._rulebook.rules
        )


def _package(file: str) -> str | None:
    *before, inside = _INSTALLED.split(file)
    return inside.partition("/")[0] if before else None
