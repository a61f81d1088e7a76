"""Elements. A plain string is always text, so nothing that was recorded can become markup."""

from collections.abc import Iterable
from html import escape
from typing import TypeAlias

from mltop.model.text import printable

_LONGEST = 1000


class Html(str):
    """Markup that this package made."""


Content: TypeAlias = "str | Iterable[Content] | None"


def tag(name: str, /, *content: Content, **attributes: str | None) -> Html:
    """Return an element. `class_` becomes `class`, `data_key` becomes `data-key`, and None is left out."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{markup(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{written}>{markup(content)}</{name}>")


def markup(content: Content) -> Html:
    if isinstance(content, Html):
        return content
    if isinstance(content, str):
        return Html(escape(clip(content)))
    return Html("".join(map(markup, content or ())))


def whole_text(text: str) -> Content:
    """Return the text in pieces that are short enough for `markup` not to clip them."""
    return [text[start : start + _LONGEST] for start in range(0, len(text), _LONGEST)]


def clip(text: str, most: int = _LONGEST) -> str:
    return printable(text if len(text) <= most else f"{text[: most - 1]}…")
