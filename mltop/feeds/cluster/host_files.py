"""Finds the hosts in a file as people and schedulers write it, and refuses a line that can be read in two ways."""

import csv
import ipaddress
import re
from collections.abc import Iterator, Sequence

_WORD = re.compile(r"(?:[^\s,\[]|\[[^\[\]]*\]?)+")
_SETTING = re.compile(  # slots=8, or slots 8
    r"\s(?:[\w-]{1,32}\s{0,8}=\s{0,8}\S*|(?:(?:max[-_])?slots|[cg]pus|cores)[\s:]{1,8}[0-9]+\b)", re.IGNORECASE
)
_RANKFILE = re.compile(r"rank\s{1,8}[0-9]+\s{0,8}=\s{0,8}(\S+)(?:\s+slots?\s*=.*)?", re.IGNORECASE)
# What a table calls its column of hosts. The first that it has counts: sinfo's NODES are a number.
_TITLES = (
    *("nodelist", "nodelist(reason)", "hostnames", "hostname", "host name", "host_name", "nodename", "node name"),
    *("host", "hosts", "name", "node", "nodes"),
)
_IN_EVERY_HOSTS_TABLE = re.compile(r"localhost.*|ip6-.*|broadcasthost")
_NUMBERS = re.compile(r"(?:[0-9]|\[[^\[\]]*\])+")
_REMEDY = "Write one host on each line, and put # before anything else."

_Line = tuple[int, str]  # with its number


class UnclearLineError(ValueError):
    def __init__(self, line: _Line, reason: str) -> None:
        super().__init__(f"line {line[0]}: {line[1][:80]!r} {reason}. {_REMEDY}")


def split_words(text: str) -> list[str]:
    """Return the words between commas and blanks. Those within brackets belong to a range."""
    return ["".join(word.split()) for word in _WORD.findall(text)]


def find_hosts(text: str) -> Iterator[tuple[int, str]]:
    """Yield each word that stands for hosts, with the number of its line. Raises UnclearLineError."""
    numbers: dict[str, int] = {}  # a PBS node file repeats each host for each of its cores
    for number, line in enumerate(text.split("\n"), start=1):
        if _WORD.search(content := line.partition("#")[0].rstrip()):
            numbers.setdefault(content, number)
    lines = [(number, content) for content, number in numbers.items()]
    if lines and not re.search("[0-9]", lines[0][1]):
        titles = [each.lower() for each in _cells(lines[0], lines[0][1])]
        if title := next((each for each in _TITLES if each in titles), None):
            return _read_column(lines, titles.index(title), len(titles))
    return _read_lines([(number, content.strip()) for number, content in lines])


def _cells(line: _Line, header: str) -> list[str]:
    if not (separator := next((each for each in "\t;|," if each in header.strip()), None)):
        return line[1].split()
    try:
        return [each.strip() for each in next(csv.reader([line[1]], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        raise UnclearLineError(line, "is no row of a table") from None


def _read_column(lines: Sequence[_Line], column: int, width: int) -> Iterator[tuple[int, str]]:
    """Read a table under its header, as from sinfo, squeue, kubectl or a spreadsheet."""
    header_number, header = lines[0]
    if width == 1:
        yield from _read_lines([(number, content.strip()) for number, content in lines[1:]])
        return
    for line in lines[1:]:
        cells = _cells(line, header)
        if not any(cells) or (len(cells) == column and cells[-2:] == ["0", "n/a"]):  # sinfo's empty partition
            continue
        if header.lower().endswith("(reason)") and "".join(cells[column : column + 1]).startswith("("):  # a pending job
            continue
        # A cell with a blank in it moves those after it.
        words = split_words(cells[column]) if len(cells) == width or column == 0 else []
        no_hosts = any(each.isdecimal() or each.lower() in (*_TITLES, "total") for each in words)
        if not words or no_hosts or len(words) > cells[column].count(",") + 1:
            raise UnclearLineError(line, f"does not fit the header in line {header_number}")
        yield from ((line[0], word) for word in words)


def _read_lines(lines: Sequence[_Line]) -> Iterator[tuple[int, str]]:
    rows = [(line, split_words(_SETTING.sub("", line[1]))) for line in lines]
    in_columns = len(rows) > 1 and len({len(words) for _, words in rows}) == 1
    addresses: dict[str, str] = {}
    for line, words in rows:
        if rank := _RANKFILE.fullmatch(line[1]):
            words = [rank[1]]
        elif len(words) > 1 and words[1].isdecimal():
            words = _without_counts(line, words)
        elif len(words) > 1 and _is_address(words[0]) and not any(map(_is_address, words[1:])):  # as in /etc/hosts
            if _IN_EVERY_HOSTS_TABLE.fullmatch(words[1]):
                continue
            if ":" not in words[0] and addresses.setdefault(words[1], words[0]) != words[0]:
                raise UnclearLineError(line, f"gives {words[1][:80]!r} a second address")
            words = [words[1]]
        elif len(words) > 1 and not _is_list(line[1], words, alone=len(rows) == 1, in_columns=in_columns):
            raise UnclearLineError(line, "has words that may not all be hosts")
        yield from ((line[0], word) for word in words)


def _without_counts(line: _Line, words: list[str]) -> list[str]:
    """Return the hosts of LSF's pairs, or the one before the further columns of Grid Engine or `sinfo --Node`."""
    if len(words) % 2 == 0 and all(each.isdecimal() for each in words[1::2]):
        hosts = words[::2]
        if not any(each.isdecimal() for each in hosts) and len({_kind(each) for each in hosts}) == 1:
            return hosts
    elif (_kind(words[0]) != "word" or "@" in line[1]) and _stem(words[0]) not in map(_stem, words[1:]):
        return words[:1]
    raise UnclearLineError(line, "has numbers that may not be counts of slots")


def _is_list(text: str, words: Sequence[str], *, alone: bool, in_columns: bool) -> bool:
    """Return whether all of a line's words are hosts. They may as well be a title, or one host's state and model."""
    if any(each.isdecimal() for each in words):
        return False
    if len({_stem(each) for each in words}) == 1:
        return True
    if text.count(",") >= len(words) - 1:
        return not in_columns
    return alone and len({_kind(each) for each in words}) == 1


def _stem(word: str) -> str:
    """Return what the hosts of one series have in common."""
    return "address" if _is_address(word) else _NUMBERS.sub("0", word.strip("!").partition("!")[0].lower())


def _kind(word: str) -> str:
    return "address" if _is_address(word) else "numbered" if _NUMBERS.search(word) else "word"


def _is_address(word: str) -> bool:
    try:
        ipaddress.ip_address(word)
    except ValueError:
        return False
    return True
