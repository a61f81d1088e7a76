"""Reads and validates a rules file. The manual is docs/reference/rules.md."""

import re
import string
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec.structs import replace

from mltop.model.profile import PHASES

FORMAT = 1
FILE_LIMIT_BYTES = 2**20
MAX_RULES = 2000
_MAX_PATTERN_CHARS = 4096

# tomllib takes quadratic time and memory for a key of many parts, and no key of ours has two.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){32}""")

_Pattern = Annotated[str, msgspec.Meta(max_length=_MAX_PATTERN_CHARS)]
Names = _Pattern | tuple[_Pattern, ...]
T = TypeVar("T", bound=msgspec.Struct)


class RulesError(Exception):
    pass


class RuleEntry(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    id: str = ""
    phase: str
    file: Names = "*"
    function: Names = "*"
    calls: Names = ()
    line: _Pattern | None = None
    own_code: bool = False
    leaf: bool = False
    root: bool = False
    fallback: bool = False
    only_in: Names = ()
    unless_in: Names = ()
    thread_has: Names = ()
    op: str | None = None
    hint: str | None = None


class CounterEntry(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    file: Names = "*"
    function: Names = "*"
    variable: Names
    own_code: bool = False
    unit: str = "unknown"


class Framework(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    format: int = FORMAT
    name: str = ""
    title: str = ""
    precedence: int = 0
    libraries: Names = ()
    packages: Names = ()
    generated_files: Names = ()
    loader_names: Names = ()
    module_methods: Names = ()
    heavy_calls: Names = ()
    free_calls: Names = ()
    training_words: Names = ()
    rules: tuple[RuleEntry, ...] = ()
    counters: tuple[CounterEntry, ...] = ()


def listed(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names


def read_rules(path: Path, *, head_only: bool = False) -> Framework:
    """Return the file's framework, or raise RulesError. `head_only` skips its rules and counters."""
    try:
        text = _read(path)
        table = _lower_keys(msgspec.toml.decode(text.partition("\n[[")[0] if head_only else text))
        if table.get("format", FORMAT) != FORMAT:
            raise RulesError(f"it has format {table['format']}, and this mltop reads format {FORMAT}")
        rules, counters = (_tables(table.pop(key, []), key) for key in ("rules", "counters"))
        framework = _convert(table, Framework)
        name = (framework.name or path.stem).lower()
        return replace(
            framework,
            name=name,
            title=framework.title or framework.name or name,
            rules=tuple(_rule(number, entry) for number, entry in enumerate(rules, start=1)),
            counters=tuple(_counter(number, entry) for number, entry in enumerate(counters, start=1)),
        )
    except OSError as error:
        raise RulesError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise RulesError(f"{path}: it is not UTF-8 text. Save it as UTF-8.") from None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:  # ValueError: an integer of 5,000 digits
        raise RulesError(f"{path}: it is not valid TOML: {error}") from None
    except RulesError as error:
        raise RulesError(f"{path}: {error}") from None


def _read(path: Path) -> str:
    with path.open(encoding="utf-8-sig") as file:
        text = file.read(FILE_LIMIT_BYTES + 1)
    if len(text) > FILE_LIMIT_BYTES:
        raise RulesError(f"it is larger than {FILE_LIMIT_BYTES >> 20} MiB")
    if deep := _DEEP_KEY.search(text):
        number = text.count("\n", 0, deep.start()) + 1
        raise RulesError(f"line {number} has a name of more than 32 parts")
    return text


def _lower_keys(table: dict[str, Any]) -> dict[str, Any]:
    lowered = {key.lower(): value for key, value in table.items()}
    if len(lowered) < len(table):
        twice = Counter(map(str.lower, table)).most_common(1)[0][0]
        raise RulesError(f"`{twice}` is spelled in two ways")
    return lowered


def _tables(entries: object, key: str) -> list[dict[str, Any]]:
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise RulesError(f"each entry of `{key}` must start with [[{key}]], in double brackets")
    if len(entries) > MAX_RULES:
        raise RulesError(f"it has more than {MAX_RULES:,} {key}")
    return entries


def _convert(table: dict[str, Any], kind: type[T]) -> T:
    if unknown := [key for key in table if key not in kind.__struct_fields__]:
        raise RulesError(f"`{unknown[0]}` is not one of the keys here: {', '.join(kind.__struct_fields__)}")
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        raise RulesError(str(error).replace("Object missing", "it lacks the").replace("$.", "")) from None


def _rule(number: int, table: dict[str, Any]) -> RuleEntry:
    try:
        table = _lower_keys(table)
        rule = _convert(table, RuleEntry)
        rule = replace(rule, id=rule.id or str(number), phase=rule.phase.strip().lower())
        rule = replace(rule, thread_has=tuple(phase.lower() for phase in listed(rule.thread_has)))
        if unknown := [phase for phase in (rule.phase, *rule.thread_has) if phase not in PHASES]:
            raise RulesError(f"`{unknown[0]}` is not one of the phases: {', '.join(PHASES)}")
        if rule.file == rule.function == "*" and not rule.line:
            raise RulesError("it needs a `file`, a `function` or a `line`")
        _check_op(rule)
    except RulesError as error:
        named = f" ({table['id']})" if "id" in table else ""
        raise RulesError(f"rule {number}{named}: {error}") from None
    return rule


def _check_op(rule: RuleEntry) -> None:
    try:
        known = ["function", "class", *re.compile(rule.line or "").groupindex]
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        raise RulesError(f"`line` is not a regular expression: {error}") from None
    try:
        parts = list(string.Formatter().parse(rule.op or ""))
    except ValueError as error:
        raise RulesError(f"`op` has a stray brace: {error}") from None
    if any(name is not None and (name not in known or form or conversion) for _, name, form, conversion in parts):
        raise RulesError(f"`op` can only use {', '.join(f'{{{name}}}' for name in known)}")


def _counter(number: int, table: dict[str, Any]) -> CounterEntry:
    try:
        counter = _convert(_lower_keys(table), CounterEntry)
        if counter.unit.lower() not in ("optimizer", "microbatch", "unknown"):
            raise RulesError("`unit` must be optimizer, microbatch or unknown")
    except RulesError as error:
        raise RulesError(f"counter {number}: {error}") from None
    return replace(counter, unit=counter.unit.lower())
