"""Tells generated strings from names that people made up, by the pairs of characters in them."""

import re
from itertools import pairwise

# What often follows each letter. These are the 270 commonest of 676 pairs, and 95% of those in the words of ML code.
_FOLLOWERS = (
    "a:bcdfgiklmnprstuvxy b:aeilorsu c:acehiklorstu d:adeilorsu e:abcdefgilmnopqrstuvwx f:aefilortuy g:aeghilnorsu "
    "h:aeiortu i:abcdefglmnoprstvxz j:e k:aeis l:adeilostuy m:abeilmopsu n:acdefgiklnopstuv o:abcdfgiklmnoprstuvw "
    "p:aehiloprstuy q:u r:acdefgiklmnoprstuvy s:acehiklmopstuwy t:acehilmorstuy u:abcdegilmnprst v:aeio w:aeinor "
    "x:eipt y:impst z:aei"
)
_IN_MODEL_NAMES = ("qw", "mn", "oe", "lm", "vl", "gp", "nv", "xl", "fp", "bf", "kv")
_COMMON_PAIRS = {*(entry[0] + follower for entry in _FOLLOWERS.split() for follower in entry[2:]), *_IN_MODEL_NAMES}
_PASSWORD_SIGNS = frozenset("!#$%&*?@^~;`'\"\\")
# These have no words in them, and are no secrets: GPUs, pointers, network interfaces, IPv6 and PCI addresses,
# and runs that are named for their settings.
_IDENTIFIER = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:GPU|MIG)-[0-9a-f-]{8,36}|0x[0-9a-f]{1,16}|(?:en|ib|roce)(?:[Ppsofdnv]{1,2}\d{1,5}){1,6}"
    r"|(?:[a-z]{1,2}\d{1,4}){0,6}(?:lr|bs|wd|ep)\d{1,4}(?:[a-z]{1,2}\d{1,4}){0,6}"
    r"|(?:[0-9a-fA-F]{0,4}:){2,7}[0-9a-fA-F]{1,4})(?![A-Za-z0-9])"
)
# Hexadecimal, UUIDs and base32, whose pairs tell too little.
_ENCODED = re.compile(r"[0-9A-Z]{24,}|(?i:[0-9a-f]{16,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")
_LETTERS = re.compile(r"[A-Z]?[a-z]{4,}")


def randomness(word: str) -> float:
    """Return the score of the word's least word-like stretch. Names stay under about 6; a key gains 1 a character."""
    word = _IDENTIFIER.sub("", word)
    without_fractions = re.sub(r"\.\d+", ".", word)
    if any(len(found) >= 20 or not found.isdigit() for found in _ENCODED.findall(without_fractions)):
        return float("inf")
    best = score = 0.0
    seen: set[tuple[str, str]] = set()  # a list such as `mlx5_0,mlx5_1` repeats itself
    for pair in pairwise(word):
        weight = _weight(*pair)
        score = max(score + (min(weight, 0) if pair in seen else weight), 0)
        best = max(best, score)
        seen.add(pair)
    # A name such as `LayoutLMv3Config` has real words around its odd stretch.
    return best - min(sum(len(each) / 3 for each in _LETTERS.findall(word) if _is_pronounceable(each)), 3)


def _is_pronounceable(letters: str) -> bool:
    return all(first + second in _COMMON_PAIRS for first, second in pairwise(letters.lower()))


def _weight(first: str, second: str) -> float:
    """Return a weight that is above 0 for a pair that is likelier in a secret than in a name."""
    pair = first + second
    if not pair.isascii():
        return -1
    if not pair.isalnum():
        return 1 if _PASSWORD_SIGNS.intersection(pair) else -1
    if pair.isdigit():
        return 0
    if not pair.isalpha():
        return 1
    common = pair.lower() in _COMMON_PAIRS
    if first.islower() and second.isupper():
        return 1.5
    return -0.5 if common else 1.5
