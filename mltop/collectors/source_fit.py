"""Checks that a file which changed after its process started still has the running code on the same lines."""

import ast
import functools
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import IntEnum
from itertools import takewhile
from typing import NamedTuple

from mltop.model.readings import Frame

# A stack that changed while it was read has frames that fit no file.
_TORN_SHARE = 0.05
_CALLEE_DEPTH = 3  # through decorators
# These run generators and context managers without naming them.
_INDIRECT = frozenset({"for", "next", "with", "yield", "await"})
_WORD, _CALL = re.compile(r"\w+"), re.compile(r"(?<!def )\b(\w+)\(")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_PARSED = "<a job's source>"

warnings.filterwarnings("ignore", module=_PARSED)  # the parser's, such as of an invalid escape


class _Statement(NamedTuple):
    scopes: tuple[str, ...]  # the function or class that runs it; a `def` line has two
    words: frozenset[str]


class _Outline(NamedTuple):
    statements: dict[int, _Statement]  # by line; none for comments, docstrings and blank lines
    calls: dict[str, set[str]]  # the names that each scope calls


class _Fit(IntEnum):
    WRONG = 0
    POSSIBLE = 1  # any statement outside a function would do
    IN_FUNCTION = 2
    NAMES_CALLEE = 3


def fits_stacks(source: bytes, path: str, stacks: Mapping[tuple[Frame, ...], float]) -> bool:
    """Return whether the frames in `path` fit its text, `source`. `stacks` has the time of each sampled stack."""
    outline, times = _outline(source), dict.fromkeys(_Fit, 0.0)
    for stack, time in stacks.items():
        if fits := [_fit(outline, frame, stack[at + 1 :]) for at, frame in enumerate(stack) if frame.file == path]:
            times[_Fit.WRONG if _Fit.WRONG in fits else max(fits)] += time
    # Most of the time can be on one line that says nothing, so the few stacks that do must agree too.
    agree = times[_Fit.NAMES_CALLEE] > times[_Fit.WRONG] or times[_Fit.IN_FUNCTION] > 0
    return agree and times[_Fit.WRONG] < _TORN_SHARE * sum(times.values())


def parse_source(source: bytes) -> ast.Module:
    """Return a file's syntax tree. It is empty if the file cannot be parsed, as in the middle of an edit."""
    try:
        return ast.parse(source, _PARSED)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])


def _fit(outline: _Outline, frame: Frame, callees: Sequence[Frame]) -> _Fit:
    """Rate a frame against its line. It is wrong outside its function, or if its callee is named only elsewhere."""
    if frame.line <= 0:  # Python has no line for some instructions
        return _Fit.POSSIBLE
    statement, function = outline.statements.get(frame.line), _function(frame)
    if statement is None or (function not in statement.scopes and (function == "<module>" or function[:1] != "<")):
        return _Fit.WRONG
    # A private name, such as `__call__`, is reached without being written.
    names = set(takewhile(lambda name: name[:1] not in "_<", map(_function, callees[:_CALLEE_DEPTH])))
    iterates = callees and _function(callees[0]) in ("__next__", "__iter__")
    if statement.words & names or (iterates and statement.words & _INDIRECT):
        return _Fit.NAMES_CALLEE
    if statement.words.isdisjoint(_INDIRECT) and names & outline.calls[statement.scopes[0]]:
        return _Fit.WRONG
    return _Fit.POSSIBLE if statement.scopes[0] == "<module>" else _Fit.IN_FUNCTION


def _function(frame: Frame) -> str:
    return frame.name.rpartition(".")[2]


@functools.lru_cache(maxsize=8)
def _outline(source: bytes) -> _Outline:
    """Return the file's statements."""
    outline = _Outline({}, defaultdict(set))
    lines = [line.decode(errors="replace") for line in source.splitlines()]
    pending: list[tuple[ast.AST, str]] = [(parse_source(source), "<module>")]
    while pending:
        node, scope = pending.pop()
        inner = node.name if isinstance(node, _SCOPES) else scope
        pending += ((child, inner) for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))
        if not isinstance(node, ast.stmt | ast.ExceptHandler) or _is_docstring(node):
            continue
        first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        body = getattr(node, "body", None)
        last = max(body[0].lineno - 1, node.lineno) if body else node.end_lineno or first
        code = {at: lines[at - 1] for at in range(first, last + 1) if lines[at - 1].strip()[:1] not in ("", "#")}
        text = "\n".join(code.values())
        statement = _Statement((scope, inner), frozenset(_WORD.findall(text)))
        for number in code:
            outline.statements.setdefault(number, statement)
        outline.calls[scope].update(_CALL.findall(text))
    return outline


def _is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
