"""A real terminal: a tmux server of its own, with one pane."""

import os
import re
import shlex
import subprocess
import time

_CLEARED = ("NO_COLOR", "COLORTERM", "COLUMNS", "LINES", "LC_ALL", "LC_CTYPE", "TMUX")


class Terminal:
    def __init__(self, folder, width=80, height=24, env=None):
        self.folder = folder
        self._socket = str(folder / "tmux")
        self._env = {name: value for name, value in os.environ.items() if name not in _CLEARED}
        self._env |= {"LANG": "C.UTF-8", "PS1": "$ ", **(env or {})}
        settings = ["set", "-g", "default-terminal", "tmux-256color", ";", "set", "-s", "escape-time", "0", ";"]
        session = ["new-session", "-d", "-x", str(width), "-y", str(height), "-c", str(folder), "sh", "-i"]
        self._tmux("-u", "-f", os.devnull, "start-server", ";", *settings, *session, ";", "set", "status", "off")
        self.resize(width, height)
        self.wait_for(r"^\$$")

    def run(self, *command):
        """The shell reports the exit status when the command ends."""
        self.type(f"clear; {shlex.join(map(str, command))}; echo status=$?")
        self.press("Enter")

    def type(self, text):
        self._tmux("send-keys", "-l", "--", text)

    def press(self, *keys):
        for key in keys:
            self._tmux("send-keys", "--", key)
            if key == "Escape":
                time.sleep(0.3)  # or the next key would be read as part of an escape sequence

    def click(self, x, y, button=0):
        """Buttons 64 and 65 are the wheel."""
        self.type(f"\x1b[<{button};{x + 1};{y + 1}M" + (f"\x1b[<{button};{x + 1};{y + 1}m" if button < 64 else ""))

    def resize(self, width, height):
        self._tmux("resize-window", "-x", str(width), "-y", str(height))

    def screen(self, *, colours=False):
        return self._tmux("capture-pane", "-p", *(["-e", "-N"] if colours else []))

    def wait_for(self, pattern, timeout_s=30, *, absent=False):
        deadline = time.monotonic() + timeout_s
        while bool(re.search(pattern, screen := self.screen(), re.MULTILINE)) == absent:
            assert time.monotonic() < deadline, f"{pattern!r} is {'still' if absent else 'not'} on:\n{screen}"
            time.sleep(0.05)
        return screen

    def state(self, name):
        """One of tmux's format variables, such as `alternate_on`."""
        return self._tmux("display-message", "-p", f"#{{{name}}}").strip()

    def close(self):
        subprocess.run(["tmux", "-S", self._socket, "kill-server"], capture_output=True)

    def _tmux(self, *arguments):
        command = ["tmux", "-S", self._socket, *arguments]
        return subprocess.run(command, env=self._env, check=True, capture_output=True, encoding="utf-8").stdout
