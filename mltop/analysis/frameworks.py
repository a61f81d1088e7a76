"""Which of the frameworks in a process is the one in use."""

from collections import Counter
from collections.abc import Collection, Sequence

from mltop.analysis.attribution import Attributor
from mltop.analysis.breakdown import MODEL_PHASES, Attribute
from mltop.analysis.samples import StackTimes

_DRIVING_SHARE = 0.2


def frameworks_seen(times: StackTimes, attribute: Attribute, attributor: Attributor) -> set[str]:
    """One with libraries of its own counts only while it runs the model: JAX programs use PyTorch's loader."""
    has_libraries = set(attributor.rulebook.libraries.values())
    return {
        framework
        for stack in times
        for frame in stack
        if (framework := attributor.origins.framework_of(frame.file))
        and (framework not in has_libraries or attribute(stack).phase in MODEL_PHASES)
    }


def driving(times: StackTimes, attribute: Attribute, attributor: Attributor, loaded: Sequence[str]) -> tuple[str, ...]:
    """Those of the `loaded` that visibly run the model, if any do. TensorBoard alone loads TensorFlow, and that JAX."""
    spent: Counter[str | None] = Counter()
    for stack, time in times.items():
        if attribute(stack).phase in MODEL_PHASES:
            spent.update(dict.fromkeys((attributor.origins.framework_of(frame.file) for frame in stack), time))
    return tuple(name for name in loaded if spent[name] > _DRIVING_SHARE * times.total())


def most_specific(seen: Collection[str], loaded: Sequence[str], attributor: Attributor) -> str | None:
    """`loaded` is in order of precedence, and decides where the stacks show none of them."""
    candidates = {*seen, *(() if any(name in seen for name in loaded) else loaded[:1])}
    return next((each.name for each in attributor.rulebook.frameworks if each.name in candidates), None)
