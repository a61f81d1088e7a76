"""Guesses the op that a line of source runs. Calls into C leave no frame, so the line is all there is."""

import builtins
import keyword
import re

from mltop.analysis.profile.ruleset import RuleSet, matches
from mltop.model.source_code import STRING_OR_COMMENT

_CALL = re.compile(r"(?<!\w)(?P<owner>\bself\.|\.)?(?P<name>[^\W\d]\w*)\(|\.(?P<method>[^\W\d]\w*)\(")
# Only between two operands, which leaves out `*args`, `-1` and decorators.
_OPERATOR = re.compile(r"(?<=[\w)\]]) ?(\*\*|[-+*/@])=? ?(?=[\w(])")
_OPERATORS = {"@": "matmul", "+": "add", "-": "sub", "*": "mul", "/": "div", "**": "pow"}
_NOT_OPS = {*keyword.kwlist, *dir(builtins)} - {"print", "open", "sum", "sorted"}


def guess_op(line: str, ruleset: RuleSet, *, tensors: bool) -> str | None:
    """Return the likeliest of the calls on the line. Operators count only if the operands are `tensors`."""
    code = STRING_OR_COMMENT.sub("''", line)
    if code.startswith(("def ", "async def ", "class ")):
        return None
    # `self.layer(x)` would have a frame of its own if it were the call that is running.
    calls = [
        found["method"] or found["name"]
        for found in _CALL.finditer(code)
        if found["method"] or found["owner"] == "." or (not found["owner"] and found["name"] not in _NOT_OPS)
    ]
    operators = [_OPERATORS[symbol] for symbol in _OPERATOR.findall(code) if tensors or symbol == "@"]

    def likelihood(name: str) -> int:
        heavy, free = (
            any(matches(each, name) for each in calls) for calls in (ruleset.heavy_calls, ruleset.free_calls)
        )
        return 2 if heavy else 0 if free else 1

    return max([*calls, *operators], key=likelihood, default=None)
