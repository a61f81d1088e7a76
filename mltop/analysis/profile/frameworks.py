"""Which of the frameworks in a process is the one in use."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from mltop.analysis.profile.attribution import Attributor
from mltop.analysis.profile.breakdown import MODEL_PHASES, Attribute
from mltop.analysis.profile.samples import StackTimes

_IN_USE_SHARE, _DRIVING_SHARE = 0.05, 0.2


def framework_shares(times: StackTimes, attribute: Attribute, attributor: Attributor) -> dict[str, float]:
    """The share of a thread's time with each framework on the stack.

    One with libraries of its own counts only while it runs the model: JAX programs use PyTorch's loader.
    """
    has_libraries = set(attributor.ruleset.libraries.values())
    spent: Counter[str] = Counter()
    for stack, time in times.items():
        names = filter(None, {attributor.origins.framework_of(frame.file) for frame in stack})
        spent.update(
            {name: time for name in names if name not in has_libraries or attribute(stack).phase in MODEL_PHASES}
        )
    total = times.total()
    return {name: time / total for name, time in spent.items() if time}


def in_use(shares: Mapping[str, float]) -> set[str]:
    """A trace is not enough: an Estimator passes through Keras while it builds its graph."""
    return {name for name, share in shares.items() if share >= _IN_USE_SHARE}


def driving(shares: Mapping[str, float], loaded: Sequence[str]) -> tuple[str, ...]:
    """Those of the `loaded` that visibly run the model, if any do. TensorBoard alone loads TensorFlow, and that JAX."""
    return tuple(name for name in loaded if shares.get(name, 0) > _DRIVING_SHARE)


def most_specific(
    seen: Collection[str], shares: Mapping[str, float], loaded: Sequence[str], attributor: Attributor
) -> str | None:
    """Where none of the `loaded` is in use, as in a starved loop, a trace decides, or else their precedence."""
    loaded = sorted(loaded, key=lambda name: -shares.get(name, 0))
    candidates = {*seen, *(() if any(name in seen for name in loaded) else loaded[:1])}
    return next((each.name for each in attributor.ruleset.frameworks if each.name in candidates), None)
