"""Runs mltop's commands on a simulated clock, and compares what they print with the files in `expected/`.

To rewrite those files: MLTOP_UPDATE_GOLDEN=1 pytest tests/golden
To see what is behind a digest: MLTOP_GOLDEN_DUMP=FOLDER pytest tests/golden, before and after the change.
"""

import asyncio
import contextlib
import gc
import hashlib
import io
import json
import os
import re
import signal
import tempfile
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock
from zoneinfo import ZoneInfo

import time_machine

from mltop import __version__
from mltop.cli.main import main
from tests.recordings import START

EXPECTED = Path(__file__).with_name("expected")


@contextlib.contextmanager
def simulated_clock():
    """Stop time at START, in UTC. Only `asyncio.sleep` moves it on, at once."""
    with time_machine.travel(START.astimezone(ZoneInfo("UTC")), tick=False) as clock:
        elapsed_s, sleep = 0, asyncio.sleep

        async def skip(seconds):
            nonlocal elapsed_s
            elapsed_s += max(seconds, 0)
            clock.shift(max(seconds, 0))
            await sleep(0)

        with mock.patch("asyncio.sleep", skip), mock.patch("time.monotonic", lambda: elapsed_s):
            yield


def mltop(*arguments, columns=132):
    """Return a command's stdout, followed by its stderr and exit status if there are any.

    It runs in this process, since starting Python would take longer than most of these commands.
    """
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True) for _ in range(2))
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.getsignal(number))
        stack.callback(gc.set_threshold, *gc.get_threshold())
        stack.enter_context(mock.patch.dict(os.environ, {"COLUMNS": str(columns)}, clear=True))
        stack.enter_context(mock.patch("sys.argv", ["mltop", *map(str, arguments)]))
        stack.enter_context(contextlib.redirect_stdout(stdout))
        stack.enter_context(contextlib.redirect_stderr(stderr))
        stack.enter_context(simulated_clock())
        try:
            main()
        except SystemExit as ending:
            status = ending.code
    messages = "".join(f"[stderr] {line}\n" for line in stderr.buffer.getvalue().decode().splitlines())
    return stdout.buffer.getvalue().decode() + messages + (f"[exit status] {status}\n" if status else "")


def export(recording, form, *options):
    """Return the exported file, followed by the command's messages."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "exported")
        messages = mltop("export", recording, "--format", form, "-o", path, *options)
        return path.read_text(encoding="utf-8") + messages


def json_outline(output, digested=()):
    """Return the JSON with a line for each key or list item, and with digests in place of the keys `digested`."""
    first, _, rest = output.partition("\n")
    lines = []
    for key, value in json.loads(first).items():
        if key in digested:
            lines.append(f"{key}: {digest(json.dumps(value))}")
        elif value and isinstance(value, list):
            lines += [f"{key}[]: {json.dumps(each, ensure_ascii=False)}\n" for each in value]
        else:
            lines.append(f"{key}: {json.dumps(value, ensure_ascii=False)}\n")
    return "".join(lines) + rest


def digest(text):
    text = _without_version(text)
    checksum = hashlib.sha256(text.encode()).hexdigest()[:16]
    if folder := os.environ.get("MLTOP_GOLDEN_DUMP"):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, checksum).write_text(text, encoding="utf-8")
    return f"{len(text)} characters, sha256 {checksum}\n"


class _PageText(HTMLParser):
    _BLOCKS = frozenset(("title", "h1", "h2", "h3", "h4", "p", "tr", "li", "dt", "div", "summary", "figure", "footer"))

    def __init__(self):
        super().__init__()
        self.parts, self._hidden_by = [], None

    def handle_starttag(self, tag, attrs):
        if tag in ("style", "script", "svg"):
            self._hidden_by = self._hidden_by or tag
        elif not self._hidden_by:
            self.parts.append("\n" if tag in self._BLOCKS else " | " if tag in ("td", "th", "dd") else " ")

    def handle_endtag(self, tag):
        if tag == self._hidden_by:
            self._hidden_by = None

    def handle_data(self, data):
        if not self._hidden_by:
            self.parts.append(data)


def page_text(html):
    """Return a page's words and tables, without its markup and drawings."""
    parser = _PageText()
    parser.feed(html)
    return "".join(" ".join(line.split()) + "\n" for line in "".join(parser.parts).splitlines() if line.strip())


def check(name, sections):
    """Compare the sections, a dict of titles and outputs, with the golden file of this name."""
    text = _without_version("\n".join(f"===== {title}\n{output}" for title, output in sections.items()))
    golden = EXPECTED / f"{name}.txt"
    if os.environ.get("MLTOP_UPDATE_GOLDEN"):
        golden.write_text(text, encoding="utf-8")
    assert text == golden.read_text(encoding="utf-8")


def _without_version(text):
    return re.sub(rf'(mltop[ @]|version="){re.escape(__version__)}', r"\1VERSION", text)
