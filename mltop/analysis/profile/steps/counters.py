"""Which locals the `[[counters]]` entries name."""

import functools
from collections.abc import Iterator

from mltop.analysis.profile.origins import Origins
from mltop.analysis.profile.rule_files import CounterEntry, listed
from mltop.analysis.profile.ruleset import RuleSet, file_pattern, names_function


class CounterNames:
    def __init__(self, ruleset: RuleSet) -> None:
        # A counter that is known by its file comes before one that is known only by its name.
        self._entries = sorted(ruleset.counters, key=lambda entry: entry.own_code and entry.file == "*")
        self._origins = Origins(ruleset)
        self.in_frame = functools.lru_cache(maxsize=4096)(self._in_frame)

    def _in_frame(self, file: str, function: str) -> dict[str, tuple[int, CounterEntry]]:
        """By variable, each with its rank. py-spy shows no globals, so code outside functions has none."""
        found: dict[str, tuple[int, CounterEntry]] = {}
        for rank, (variable, entry) in enumerate(self._variables() if function != "<module>" else ()):
            if (
                names_function(entry.function, function)
                and file_pattern(listed(entry.file)).match(file)
                and not (entry.own_code and self._origins.is_library(file))
            ):
                found.setdefault(variable, (rank, entry))
        return found

    def _variables(self) -> Iterator[tuple[str, CounterEntry]]:
        return ((variable, entry) for entry in self._entries for variable in listed(entry.variable))
