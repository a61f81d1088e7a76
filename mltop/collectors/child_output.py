"""Runs a program, with limits on its output and its time."""

import os
import selectors
import subprocess
import time
from collections.abc import Mapping, Sequence


class TooMuchOutput(Exception):
    pass


def run_capped(
    command: Sequence[str], max_bytes: int, timeout_s: float, env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[bytes]:
    """Run a program to its end. Raises OSError, TooMuchOutput or TimeoutExpired.

    `subprocess.run` would keep any amount of output, and would wait for a child that does not die.
    """
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=env)
    assert child.stdout and child.stderr
    deadline, output, errors = time.monotonic() + timeout_s, bytearray(), bytearray()
    with child.stdout, child.stderr, selectors.PollSelector() as pipes:
        pipes.register(child.stdout, selectors.EVENT_READ, output)
        pipes.register(child.stderr, selectors.EVENT_READ, errors)
        try:
            while pipes.get_map():
                if (left_s := deadline - time.monotonic()) <= 0:
                    raise subprocess.TimeoutExpired(child.args, timeout_s)
                for pipe, _ in pipes.select(left_s):
                    if chunk := os.read(pipe.fd, 2**16):
                        pipe.data.extend(chunk)
                    else:
                        pipes.unregister(pipe.fd)
                if len(output) + len(errors) > max_bytes:
                    raise TooMuchOutput
            child.wait(deadline - time.monotonic())
        finally:
            child.kill()  # without waiting: a process that is stuck in a driver does not die
    return subprocess.CompletedProcess(command, child.returncode, bytes(output), bytes(errors))
