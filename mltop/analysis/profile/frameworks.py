"""Decides which of a process's frameworks is the one in use."""

from collections import Counter
from collections.abc import Sequence

from mltop.analysis.profile.attribution import Attributor
from mltop.analysis.profile.breakdown import MODEL_PHASES, Attribute
from mltop.analysis.profile.samples import StackTimes

# A few samples are not enough: an Estimator passes through Keras while it builds its graph.
_IN_USE_SHARE = 0.05
_DRIVING_SHARE = 0.2


class FrameworkUse:
    """Tracks the share of the working thread's time that has each framework on the stack."""

    def __init__(self, attributor: Attributor) -> None:
        self._attributor = attributor
        self._shares: dict[str, float] = {}
        self._seen: set[str] = set()

    def update(self, times: StackTimes, attribute: Attribute) -> None:
        # A framework with its own libraries counts only while it runs the model: JAX programs use PyTorch's loader.
        has_libraries = set(self._attributor.ruleset.libraries.values())
        spent: Counter[str] = Counter()
        for stack, time in times.items():
            for name in filter(None, {self._attributor.origins.framework_of(frame.file) for frame in stack}):
                if name not in has_libraries or attribute(stack).phase in MODEL_PHASES:
                    spent[name] += time
        total = times.total()
        self._shares = {name: time / total for name, time in spent.items() if time}
        self._seen |= {name for name, share in self._shares.items() if share >= _IN_USE_SHARE}

    def driving(self, loaded: tuple[str, ...]) -> tuple[str, ...]:
        """Return the frameworks that visibly run the model. TensorBoard alone loads TensorFlow, and that loads JAX."""
        return tuple(name for name in loaded if self._shares.get(name, 0) > _DRIVING_SHARE)

    def most_specific(self, loaded: Sequence[str]) -> str | None:
        """Return the framework to show. If none is in use, as in a starved loop, the largest share decides."""
        loaded = sorted(loaded, key=lambda name: -self._shares.get(name, 0))
        candidates = {*self._seen, *(loaded[:1] if self._seen.isdisjoint(loaded) else ())}
        return next((each.name for each in self._attributor.ruleset.frameworks if each.name in candidates), None)
