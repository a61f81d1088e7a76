"""Explains why a connection ended, from its last output."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from mltop.model.secrets.text import mask_text


class Failure(NamedTuple):
    detail: str
    # Only a person can mend it, and repeated failed logins get an account locked.
    permanent: bool = False


GARBAGE = "It sends something other than mltop's messages."
_INSTALL = "Install it there, or say where it is with --remote-command."
# What to look for, what it means, the remedy, and whether it lasts.
_KNOWN = (
    (r"No such command 'node'", "It runs an older mltop", "Install the same version on every host.", True),
    (r"No module named '?mltop|mltop: (command )?not found", "It lacks mltop", _INSTALL, True),
    (r"HOST IDENTIFICATION HAS CHANGED", "Its host key has changed", "Check that, then update known_hosts.", True),
    (r"Host key verification failed", "Its host key is unknown", "Log in once with ssh, to check and accept it.", True),
    (r"pam_slurm", "It refuses the login", "Use --slurm JOBID.", True),
    (
        r"Permission denied \(|Too many authentication failures|account (is|has)",
        "It refuses the login",
        "ssh must work without a prompt, as with a key in ssh-agent.",
        True,
    ),
    (r"Unable to create step", "Slurm refuses a step in the job", "It may be suspended, or still starting.", False),
    (r"Could not resolve hostname", "Its name is unknown", "", False),
    (r"Connection refused|timed out|No route to host|is unreachable|failed on node", "It is down", "", False),
)
_QUOTED = 160
_NOT_FOUND = 127


def explain(lines: Sequence[str], status: int | None, *, greeted: bool) -> Failure:
    """Return the cause and the remedy. `lines` are the last plain text from stdout and stderr."""
    last = f" {quote(lines[-1])}" if lines else ""
    if greeted:
        ended = "The connection was lost." if status is None else f"mltop ended there, with status {status}."
        return Failure(f"{ended}{last}")
    for pattern, meaning, remedy, permanent in _KNOWN:
        if line := next((each for each in lines if re.search(pattern, each)), None):
            return Failure(f"{meaning}. {remedy} {quote(line)}".replace("  ", " "), permanent)
    if status == _NOT_FOUND:
        return Failure(f"It lacks mltop. {_INSTALL}{last}", permanent=True)
    if status is None:
        return Failure(f"The connection ended before mltop started.{last or ' Does the command pass stdin on?'}")
    return Failure(f"mltop did not start there (status {status}).{last}")


def quote(line: str) -> str:
    line = mask_text(line[: _QUOTED + 1024])  # a login script under `set -x` prints what it exports
    return f"({line[:_QUOTED]}{'...' if len(line) > _QUOTED else ''})"
