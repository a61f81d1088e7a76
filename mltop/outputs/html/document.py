"""The frame of a page: its style and scripts, inline, and a policy that allows nothing else."""

import base64
import functools
import hashlib
from importlib.resources import files

from rich.color import Color

from mltop.outputs.html.markup import Content, Html, markup, tag
from mltop.outputs.html.table import COLUMN_STYLE
from mltop.views.palette import PHASE_LOOKS


def document(title: str, content: Content, *, live: bool = False) -> str:
    head = (
        Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'),
        Html(f'<meta http-equiv="Content-Security-Policy" content="{policy(live=live)}">'),
        Html('<link rel="icon" href="data:,">'),  # or a browser asks for /favicon.ico
        tag("title", title),
        tag("style", _style()),
    )
    status = tag("div", id="status", role="status") if live else None
    body = tag("body", status, content, tag("div", id="tip", hidden=""), tag("script", _script(live)))
    return f"<!doctype html>\n{markup(tag('html', tag('head', head), body, lang='en'))}\n"


def policy(*, live: bool) -> str:
    allowed = f"style-src {_digest(_style())}; script-src {_digest(_script(live))}; img-src data:"
    connect = "; connect-src 'self'" if live else ""
    return f"default-src 'none'; {allowed}{connect}; base-uri 'none'; form-action 'none'"


@functools.cache
def _style() -> Html:
    colours = {phase: Color.from_ansi(look.colour.of_256).get_truecolor().hex for phase, look in PHASE_LOOKS.items()}
    colours["productive"] = colours["forward"]
    phase_style = "".join(f".p-{name} {{ --colour: {each}; }}\n" for name, each in colours.items())
    return Html(_asset("page.css") + phase_style + COLUMN_STYLE)


@functools.cache
def _script(live: bool) -> Html:
    return Html("".join(map(_asset, ("tip.js", "flame.js", *(["live.js"] if live else [])))))


def _asset(name: str) -> str:
    return (files("mltop.outputs.html") / "assets" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
