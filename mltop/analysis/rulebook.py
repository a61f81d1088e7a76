"""What mltop knows about frameworks, loaded from `rules/*.toml`. The format is in docs/rules.md."""

import fnmatch
import functools
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


class _RuleEntry(msgspec.Struct, forbid_unknown_fields=True):
    id: str
    phase: str
    file: str | tuple[str, ...] = "*"
    function: str | tuple[str, ...] = "*"
    line: str | None = None
    leaf: bool = False
    fallback: bool = False
    unless_in: tuple[str, ...] = ()
    op: str | None = None
    hint: str | None = None


class Framework(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    title: str
    precedence: int = 0
    libraries: tuple[str, ...] = ()
    loader_names: tuple[str, ...] = ()
    heavy_calls: tuple[str, ...] = ()
    free_calls: tuple[str, ...] = ()
    rules: tuple[_RuleEntry, ...] = ()


class Rule(NamedTuple):
    name: str  # framework/id
    entry: _RuleEntry
    file: re.Pattern[str]
    function: re.Pattern[str]
    line: re.Pattern[str] | None


class Rulebook:
    def __init__(self, frameworks: Iterable[Framework]) -> None:
        self.frameworks = {each.name: each for each in sorted(frameworks, key=lambda each: -each.precedence)}
        ordered = self.frameworks.values()
        self.libraries = {library: each.name for each in ordered for library in each.libraries}
        self.loader_names = {name for each in ordered for name in each.loader_names}

    # Compiled on first use: a command that takes no stacks needs no patterns.
    @functools.cached_property
    def rules(self) -> tuple[Rule, ...]:
        return tuple(
            Rule(
                name=f"{framework.name}/{entry.id}",
                entry=entry,
                file=_globs(entry.file, prefix=r"(?:.*/)?"),
                function=_globs(entry.function),
                line=re.compile(entry.line) if entry.line else None,
            )
            for framework in self.frameworks.values()
            for entry in framework.rules
        )

    @functools.cached_property
    def heavy_calls(self) -> re.Pattern[str]:
        return _globs([name for each in self.frameworks.values() for name in each.heavy_calls])

    @functools.cached_property
    def free_calls(self) -> re.Pattern[str]:
        return _globs([name for each in self.frameworks.values() for name in each.free_calls])

    def title(self, framework: str) -> str:
        return self.frameworks[framework].title if framework in self.frameworks else framework

    def hint(self, rule_name: str) -> str | None:
        return next((rule.entry.hint for rule in self.rules if rule.name == rule_name), None)


@functools.cache
def load_rulebook() -> Rulebook:
    files = sorted(Path(__file__).with_name("rules").glob("*.toml"))
    return Rulebook(msgspec.convert(tomllib.loads(file.read_text("utf-8")), Framework) for file in files)


def _globs(patterns: str | Iterable[str], prefix: str = "") -> re.Pattern[str]:
    patterns = [patterns] if isinstance(patterns, str) else patterns
    return re.compile(f"{prefix}(?:{'|'.join(map(fnmatch.translate, patterns))})")
