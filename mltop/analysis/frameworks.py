"""Which of the frameworks in a process is the one in use."""

from collections.abc import Collection, Sequence

from mltop.analysis.attribution import Attributor
from mltop.analysis.breakdown import MODEL_PHASES, Attribute
from mltop.analysis.samples import StackTimes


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


def most_specific(seen: Collection[str], loaded: Sequence[str], attributor: Attributor) -> str | None:
    """`loaded` is in order of precedence, and decides where the stacks show none of them."""
    candidates = {*seen, *(() if any(name in seen for name in loaded) else loaded[:1])}
    return next((each.name for each in attributor.rulebook.frameworks if each.name in candidates), None)
