"""Matches the regular expressions of the user's rules in a child process.

One can backtrack for years. `re` has no time limit, holds the GIL, and outside the main thread cannot be interrupted.
An engine with a limit would read some patterns otherwise than the releases that they were written for.
"""

import contextlib
import functools
import json
import subprocess
import sys
import threading

import msgspec

# All patterns draw on one budget of CPU time, which each search adds to. A sound one takes microseconds.
_MAX_BUDGET_S, _MIN_LIMIT_S, _PER_SEARCH_S = 0.5, 0.01, 0.001
# The timer's signal ends the child. It counts CPU time, so a busy machine turns no rule off.
_CHILD = """
import functools, json, re, signal, sys, time
signal.signal(signal.SIGPROF, signal.SIG_DFL)
compiled = functools.cache(re.compile)
for request in sys.stdin:
    pattern, text, limit_s = json.loads(request)
    search, began = compiled(pattern).search, time.thread_time()
    signal.setitimer(signal.ITIMER_PROF, limit_s)
    found = search(text)
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(json.dumps([found and found.groupdict(""), time.thread_time() - began]), flush=True)
"""


class LineMatcher:
    """Searches lines in a child process, which starts with the first search and ends with mltop."""

    def __init__(self) -> None:
        self.turned_off: dict[str, str] = {}  # the reason, by pattern
        self.search = functools.lru_cache(maxsize=16384)(self._search)
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        self._budget_s = _MAX_BUDGET_S

    def _search(self, pattern: str, text: str) -> dict[str, str] | None:
        """Return the named groups of the first match, or None if there is none or the pattern is turned off."""
        with self._lock:
            if pattern in self.turned_off:
                return None
            try:
                reply = self._ask(json.dumps([pattern, text, max(self._budget_s, _MIN_LIMIT_S)]))
            except OSError as error:
                reply, reason = b"", f"cannot be matched ({error.strerror})"
            else:
                reason = "takes too long. Take nested repeats, as in (a+)+, out of it"
            if not reply:
                self.turned_off[pattern], self._budget_s = reason, 0
                self._end_child()
                return None
            groups, used_s = msgspec.json.decode(reply, type=tuple[dict[str, str] | None, float])
            self._budget_s = min(self._budget_s + _PER_SEARCH_S - used_s, _MAX_BUDGET_S)
            return groups

    def _ask(self, request: str) -> bytes:
        self._child = self._child or subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _CHILD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of the reach of Ctrl-C
        )
        assert self._child.stdin and self._child.stdout
        self._child.stdin.write(f"{request}\n".encode())
        self._child.stdin.flush()
        return self._child.stdout.readline()

    def _end_child(self) -> None:
        child, self._child = self._child, None
        if child:
            with contextlib.suppress(OSError):
                child.communicate()
