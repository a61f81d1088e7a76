"""The hosts that `--hosts` names."""

import math
import os
import re
from collections.abc import Iterable, Iterator

from mltop.feeds.cluster.host_files import UnclearLineError, find_hosts, split_words

MOST_HOSTS = 4096
_MOST_CHARACTERS = 4_000_000  # a PBS node file repeats each host for each of its cores
# Nothing that a program takes for an option, or that means anything to a shell which it may pass the name on to.
_NAME = re.compile(r"[\w:][\w.:@/+-]{0,254}", re.ASCII)
_WITH_COUNT = re.compile(r"([^:]+):([0-9]{1,9})(:ifhn=.*)?")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18})(?:/[0-9]{1,9})?)?")
_MOST_SLOTS = 1024
_LONGEST_WORD = 100_000  # Slurm lists scattered nodes one by one, within one pair of brackets
_MOST_MENTIONS = 16 * MOST_HOSTS  # ranges that overlap are each expanded
_NO_RANGE = "is no range of hosts. Write one as node[01-16,20]."


def read_hosts(values: Iterable[str]) -> tuple[str, ...]:
    """Return each host once, in the order given. A value is a list with ranges, or @FILE. Raises ValueError."""
    hosts: dict[str, str] = {}
    seen: set[str] = set()
    left_out: set[str] = set()
    mentions = 0
    for value in values:
        for place, word in _words(value):
            if word in seen:
                continue
            seen.add(word)
            try:
                for name, wanted in _mentions(word):
                    if (mentions := mentions + 1) > _MOST_MENTIONS:
                        raise ValueError(f"takes the list past {_MOST_MENTIONS:,} names, counting those that repeat.")
                    if wanted:
                        hosts.setdefault(name.lower(), name)
                    else:
                        left_out.add(name.lower())
            except ValueError as error:
                raise ValueError(f"{place}{word[:80]!r} {error}") from None
            if max(len(hosts), len(left_out)) > MOST_HOSTS:
                raise ValueError(f"it names more than {MOST_HOSTS:,} hosts.")
    if not (names := tuple(name for key, name in hosts.items() if key not in left_out)):
        raise ValueError("it names no host.")
    return names


def _words(value: str) -> Iterator[tuple[str, str]]:
    """Yield each word with its place, for messages. Several lines, as from "$(sinfo)", are read as a file."""
    if value.startswith("@"):
        source, text = f"{value[1:]}, ", _read_file(value[1:])
    elif "\n" in value.strip():
        source, text = "", value
    else:
        yield from (("", word) for word in split_words(value))
        return
    try:
        yield from ((f"{source}line {number}: ", word) for number, word in find_hosts(text))
    except UnclearLineError as error:
        raise ValueError(f"{source}{error}") from None


def _read_file(path: str) -> str:
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text.") from None
    if len(text) > _MOST_CHARACTERS:
        raise ValueError(f"{path} is larger than {_MOST_CHARACTERS // 10**6} MB.")
    return text


def _mentions(word: str) -> Iterator[tuple[str, bool]]:
    """Yield each name in a word, and whether it is wanted. A name after `!` is left out."""
    if len(word) > _LONGEST_WORD:
        raise ValueError(f"is longer than {_LONGEST_WORD:,} characters.")
    for position, part in enumerate(word.split("!")):
        if part or position:
            yield from ((name, not position) for name in _expand(part))


def _expand(word: str) -> list[str]:
    if counted := _WITH_COUNT.fullmatch(word):
        if int(counted[2]) > _MOST_SLOTS or counted[2] == "22":
            raise ValueError("seems to name a port. Set that in ~/.ssh/config, or with --via 'ssh -p PORT {host}'.")
        word = counted[1]
    names = _expand_ranges(word) if "[" in word else [word]
    if not all(map(_NAME.fullmatch, names)):
        raise ValueError("is no host name. One has letters, digits and . _ - : @ / +, and does not start with a dash.")
    return names


def _expand_ranges(word: str) -> list[str]:
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

    def size(ranges: str) -> int:
        # ClusterShell takes whatever int() does, such as 1_000, and would expand it before it could be counted.
        spans = [span for each in ranges.split(",") if (span := _RANGE.fullmatch(each))]
        if len(spans) <= ranges.count(","):
            raise ValueError(_NO_RANGE)
        return sum(abs(int(span[2] or span[1]) - int(span[1])) + 1 for span in spans)

    if math.prod(map(size, re.findall(r"\[([^\[\]]*)", word))) > MOST_HOSTS:
        raise ValueError(f"stands for more than {MOST_HOSTS:,} hosts.")
    try:
        return list(NodeSet(word, resolver=RESOLVER_NOGROUP))
    except (NodeSetException, ValueError):
        raise ValueError(_NO_RANGE) from None
