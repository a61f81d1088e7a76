"""Masks Python source: its strings and comments are hidden unless they are plainly harmless."""

import functools
import re
from bisect import bisect_right
from collections.abc import Collection
from itertools import accumulate

from mltop.model.secrets.literals import Literal, find_literals
from mltop.model.secrets.named import MASK, holds_secret, is_secret
from mltop.model.secrets.randomness import randomness
from mltop.model.secrets.text import RANDOM, mask_text

_MOST_WORDS = 3
_LONGEST_PLAIN = 200
_CONTEXT_CHARACTERS, _LONGEST_LINE = 2000, 10_000
_SUSPICIOUS = 5  # a string is hidden at a lower score than an argument

_NAME = re.compile(r"[^\W\d]\w*")
# A password that follows one of these has no name of its own.
_LOGIN = re.compile(
    r"(?i)log_?[io]n$|sign_?in|connect(ion)?$|auth(?!or)|(^|_)user(name)?$|^admin$|hmac|crypt|^s?ftp|^bearer$"
)
_PLACEHOLDER = re.compile(
    r"(?:%[YymdHMSbjf][-_:.T]?){2,}"  # a date's format
    r"|\{[\w.:!<>^,%+ ]{0,20}\}|%(?:\(\w+\))?[-+]?\d*(?:\.\d+)?[sdrfeg]|\\[nrt]|(?<![A-Za-z])%"
)
# These look random or like passwords: einsum's equations, and networks such as `ResNet50` and `InceptionV3`.
_NOTATION = re.compile(
    r"(?:[a-zA-Z.]{1,8}, ?){0,5}[a-zA-Z.]{1,8} ?-> ?[a-zA-Z.]{0,8}"
    r"|[A-Z][a-z]{1,12}(?:(?:Net|NeXt)(?:V\d)?[A-Z]?\d{0,3}|V\d)"
)
_WORD = re.compile(r"[^\W\d]\w{2,}")
# How people make passwords: with signs, with words run together, of digits, or of a word and digits.
_LIKE_A_PASSWORD = re.compile(
    r"[!@#$%^&?\\]\w|\w[!@#$%^&?\\]|[a-z]{17}|^\d{6,}$|^(?=.*[A-Z])(?=.*\d)[^\W_]{6,}$|^[^\W\d_]+\d{4,}$"
)
# The name of a field or a variable, where the secret's name is expected: `env["A"]`, `env.get("A"` and `{"a":`.
_KEY_BEFORE = re.compile(r"""(?:[\w)\]]\[|\.(?:get|pop|setdefault|add_argument)\(|\bgetenv\()\s*["']\Z""")
_ITEM_BEFORE, _ITEM_AFTER = re.compile(r"""[{,]\s*["']\Z"""), re.compile(r"""["']\s*:""")
# These two are everyday keywords, which say nothing of the value of a later keyword.
_EVERYDAY_KEYWORD = re.compile(r"""\b(?:key|token)=(?:[\w.]*token(?=,)|(?=(?:[\w.]+|"[^"]*"|'[^']*'),))""")
_OWN_KEYWORD = re.compile(r"""\b(\w+)=[a-zA-Z]{0,2}["']\Z""")
_NAME_OR_NUMBER = re.compile(r"""([^\W\d]\w*)(?:["']?\]? ?(?:: int =|==?|:) ?(\d{4,})\b)?|(?<![\w.])(\d{6,})\b""")
_LONG_WORD = re.compile(r"[\w+/]{16,}")


@functools.lru_cache(maxsize=4096)
def mask_source(code: str) -> str:
    """Return the code, which starts with a statement, with what could be a secret hidden."""
    lines = code.split("\n")
    return "\n".join(mask_source_lines(code, range(1, len(lines) + 1), reopen=False).values())


def mask_source_lines(source: str, numbers: Collection[int], *, reopen: bool = True) -> dict[int, str]:
    """Return the masked lines of a whole file that have these numbers, from 1.

    With `reopen`, a line that begins inside a string gets that string's opening quotes, and so reads right alone.
    """
    starts = [0, *accumulate(len(line) + 1 for line in source.split("\n"))]
    wanted = sorted(number for number in numbers if 0 < number < len(starts))
    stop = min(starts[wanted[-1]], starts[wanted[-1] - 1] + _LONGEST_LINE + 1) if wanted else 0
    literals = list(find_literals(source, stop))
    ends = [each.end for each in literals]
    masked = {}
    for number in wanted:
        at, end, parts = starts[number - 1], min(starts[number] - 1, starts[number - 1] + _LONGEST_LINE), []
        for index in range(bisect_right(ends, at - 1), len(literals)):
            literal = literals[index]
            if literal.start > end:
                break
            text = source[max(literal.start, at) : min(literal.end, end)]
            opening = literal.opening if reopen else ""
            parts.append(opening if literal.start < at else _mask_code(source[at : literal.start]))
            mask = f" {MASK}" if literal.opening == "#" else MASK
            parts.append(text if not text.strip() or _is_harmless(literal, source) else mask)
            at = min(literal.end, end)
        masked[number] = _mask_numbers("".join(parts) + _mask_code(source[at:end]))
    return masked


def _mask_code(code: str) -> str:
    """Mask random words outside strings: a key can be a number, and a template has no quotes around its text."""
    return _LONG_WORD.sub(lambda word: MASK if randomness(word[0]) >= 2 * RANDOM else word[0], code)


def _mask_numbers(line: str) -> str:
    """Mask a number that is assigned to a secret's name, and any long number after such a name or a login."""
    hinted = False

    def mask(found: re.Match[str]) -> str:
        nonlocal hinted
        name, number = found[1] or "", found[2] or found[3]
        hinted = hinted or _is_hint(name)
        hidden = number and (is_secret(name) or (hinted and len(number) >= 6))
        return found[0].removesuffix(number) + MASK if hidden else found[0]

    return _NAME_OR_NUMBER.sub(mask, line)


def _is_hint(name: str) -> bool:
    return is_secret(name) or bool(_LOGIN.search(name))


def _is_harmless(literal: Literal, source: str) -> bool:
    text = source[literal.start : min(literal.end, literal.start + _LONGEST_PLAIN + 1)]
    if not literal.closed or "\n" in text or not _is_plain(text):
        return False
    before = source[max(literal.statement, literal.start - _CONTEXT_CHARACTERS) : literal.start]
    if _KEY_BEFORE.search(before) or (_ITEM_BEFORE.search(before) and _ITEM_AFTER.match(source, literal.end)):
        return True
    if keyword := _OWN_KEYWORD.search(before):
        own = keyword[1] if holds_secret(keyword[1], text) or not is_secret(keyword[1]) else ""
        before = _EVERYDAY_KEYWORD.sub(" ", before[: keyword.start()]) + own
    # Beside a secret's name, even a short word is the secret. A sentence can hold both.
    names = _NAME.findall(f"{before} {text}" if len(text.split()) > 1 else before)
    return not any(map(str.isalnum, text)) or not any(map(_is_hint, names))


@functools.lru_cache(maxsize=4096)
def _is_plain(text: str) -> bool:
    """Return whether the text is a few words, a number, a device, a path or a model's name."""
    if _NOTATION.fullmatch(text):
        return True
    bare = _PLACEHOLDER.sub(" ", text).strip()
    like_a_password = _LIKE_A_PASSWORD.search(bare) or _LIKE_A_PASSWORD.search(bare.partition(":")[2])
    if len(text) > _LONGEST_PLAIN or like_a_password or mask_text(bare, _SUSPICIOUS) != bare:
        return False
    return sum(1 if "/" in word else len(_WORD.findall(word)) for word in bare.split()) <= _MOST_WORDS
