"""The table `[server.metrics]` of a rule file: how to reach a server's `/metrics`, and which of them mean what."""

import math
import re
from typing import Annotated, NamedTuple

import msgspec

from mltop.model.rule_names import listed

Names = str | tuple[str, ...]
GAUGES = ("requests_running", "requests_waiting", "cache_used", "requests_per_step")
COUNTERS = ("requests", "prompt_tokens", "output_tokens", "preemptions", "steps")
MEANS = ("first_token", "between_tokens", "queue")
_TERM = re.compile(r"([a-zA-Z_:][\w:]*)(?:\{(\w+)=([\w.-]*)\})?", re.ASCII)


class Term(NamedTuple):
    """The series of one metric, or only those in which `label` has `value`."""

    name: str
    label: str = ""
    value: str = ""


class MetricRules(msgspec.Struct, forbid_unknown_fields=True, kw_only=True, frozen=True):
    """Each figure is a sum such as `a + b{label=value}`, or a list of sums, of which the first that exists counts."""

    port: Names = ()  # flags and variables
    default_port: int = 0
    tls_with: Names = ()
    never: str = ""  # why a request could do harm, and is not sent
    never_with: Names = ()  # flags and variables, where it could only with one of them
    turn_on: str = ""  # what to do where the server exports none
    copies: Names = ()  # labels that tell apart ranks which report the same work
    digits: Annotated[int, msgspec.Meta(ge=1, le=17)] | None = None  # to which the server rounds its numbers

    requests_running: Names = ()
    requests_waiting: Names = ()
    cache_used: Names = ()  # from 0 to 1
    requests: Names = ()
    prompt_tokens: Names = ()
    output_tokens: Names = ()
    preemptions: Names = ()
    steps: Names = ()  # whatever grows all through a long request
    requests_per_step: Names = ()  # the mean since the start, where `output_tokens` grows only as requests end
    prompt_tokens_per_step: Annotated[float, msgspec.Meta(ge=1)] = (
        math.inf
    )  # with that, the default of `max_batched_tokens`
    # A histogram, or `seconds / events`.
    first_token: Names = ()
    between_tokens: Names = ()
    queue: Names = ()

    def __post_init__(self) -> None:
        self.sums()

    def sums(self) -> dict[str, list[tuple[Term, ...]]]:
        """Return the alternatives for each total. A mean has two totals, such as `queue_sum` and `queue_count`."""
        sums = {name: [_parse(text) for text in listed(getattr(self, name))] for name in GAUGES + COUNTERS}
        for name in MEANS:
            texts = listed(getattr(self, name))
            pairs = [text.split("/", 1) if "/" in text else (f"{text}_sum", f"{text}_count") for text in texts]
            sums[f"{name}_sum"], sums[f"{name}_count"] = ([_parse(pair[at]) for pair in pairs] for at in (0, 1))
        return sums


def _parse(text: str) -> tuple[Term, ...]:
    terms = [_TERM.fullmatch(each.strip()) for each in text.split("+")]
    if not all(terms):
        raise ValueError(f"{text!r} is not a sum of metrics, such as 'name + other{{label=value}}'")
    return tuple(Term(*each.groups("")) for each in terms if each)
