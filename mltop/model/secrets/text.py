"""Masks free text, such as an argument, a shell's script, an environment's value or a line of a log."""

import functools
import re

from mltop.model.secrets.named import MASK, holds_secret, mask_named
from mltop.model.secrets.randomness import randomness

RANDOM = 7  # the score from which a word is hidden
_LIKE_A_NAME, _KEY_IN_PATH = 4, 9

# A quote ends a word where code or JSON would have one. Elsewhere it can be part of a password.
_WORD = re.compile(r"""(?:[^\s"']|(?<=[^\s(\[{=:,\\])["'](?=[^\s)\]}:,]))+""")
# What leads up to a value: an option, a name with its equals sign, or a URL's scheme and host.
_LEAD = re.compile(
    r"[(\[{]*(?:[-+]{0,2}[A-Za-z_][\w.-]*=(?=[^=]))?(?:[a-z][a-z0-9+]*://(?:[^/@]*@)?[^/?#]*/?)?|--[\w-]+$"
)
# A web address is no path: it can be a key in itself, as a webhook's is.
_PATH = re.compile(r"(?:(?:s3a?|gs|gcs|az|abfss?|oss|r2|hdfs|hf|file|docker)://)?([\w./@+~*{}%=-]+)")
_FOLDER_OR_EXTENSION = re.compile(r"^[~.]*/[a-z]{3,}/|\.(?:[a-z]{2,5}|safetensors|parquet|tfrecords?|h5)$")
_HASH_IN_URL = re.compile(r"(?<=/)(?:[0-9a-f]{16,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})(?![^/?])")
_LONG_COMPONENT = re.compile(r"[\w+-]{16,}")


@functools.lru_cache(maxsize=256)  # a recording repeats its lines
def mask_text(text: str, threshold: float = RANDOM) -> str:
    """Return the text without its named secrets, and without any word that looks random and is no path."""
    return _WORD.sub(lambda word: _mask_word(word[0], threshold), mask_named(text))


def mask_variable(name: str, value: str) -> str:
    return MASK if value and holds_secret(name, value) else mask_text(value)


def _mask_word(word: str, threshold: float) -> str:
    if len(word) < 6 or not _looks_random(word, threshold):
        return word
    lead = _LEAD.match(word)
    kept = lead[0] if lead and not _looks_random(lead[0], _LIKE_A_NAME) else ""
    name, equals, _ = kept.partition("=")
    value = word[len(name) + 1 :] if equals else word
    parts = re.split(r"[,;]|:(?!//)", value.strip("()[]<>.,:"))
    if all(_is_path(part) or not _looks_random(part, _LIKE_A_NAME) for part in parts) and any(map(_is_path, parts)):
        return _LONG_COMPONENT.sub(lambda found: MASK if _is_key(found[0]) else found[0], word)
    # A commit's hash cannot be told from a key, but the rest of its address can stay.
    if "://" in kept and not _looks_random(rest := _HASH_IN_URL.sub(MASK, word), threshold):
        return rest
    return kept + MASK


def _is_key(component: str) -> bool:
    """Return whether a part of a path is random and rich in capitals, unlike hashes and the names of runs."""
    return 6 * sum(map(str.isupper, component)) >= len(component) and randomness(component) >= _KEY_IN_PATH


def _looks_random(text: str, threshold: float) -> bool:
    """Return whether the text, or a value after an equals sign in it (as in a URL's query), looks random."""
    text = text.replace(MASK, " ")
    return any(randomness(part) >= threshold for part in {text, *re.findall(r"=([^=&]+)", text)})


def _is_path(text: str) -> bool:
    """Return whether the text is a path. Base64 has slashes too, but far more capitals."""
    if not (found := _PATH.fullmatch(text)):
        return False
    return bool(_FOLDER_OR_EXTENSION.search(found[1])) or ("/" in text and 7 * sum(map(str.isupper, text)) < len(text))
