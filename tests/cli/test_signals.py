"""A signal ends a command, and the end of its input ends a node, whatever their threads are doing."""

import fcntl
import signal
import subprocess
import sys
import textwrap

import pytest

from mltop.feeds.cluster.protocol import Ping, to_node
from tests.running import MLTOP

pytestmark = pytest.mark.slow

COMMAND = """
import asyncio, signal, sys, threading, time, weakref
from mltop.cli import signals

def once_the_loop_sleeps(act):
    def wait():
        while sys._current_frames()[threading.main_thread().ident].f_code.co_name != "select":
            time.sleep(0.01)
        time.sleep(0.05)  # if that is too little, the signal merely works at once
        act()
    threading.Thread(target=wait, daemon=True).start()

async def work():
    try:
{body}
        await asyncio.Event().wait()
    finally:
        print("unwound", flush=True)

signals.run_until_signalled(work())
"""


def ending(body):
    """The exit status, stdout and stderr of a command that does this and then waits for ever."""
    program = COMMAND.format(body=textwrap.indent(textwrap.dedent(body), " " * 8))
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=30)
    return done.returncode, done.stdout, done.stderr


def test_a_signal_that_does_not_interrupt_the_event_loops_sleep_still_unwinds():
    """Here another thread takes it. One that comes just before the sleep has the same effect."""
    assert ending("once_the_loop_sleeps(lambda: signal.raise_signal(signal.SIGTERM))") == (143, "unwound\n", "")


def test_a_signal_during_a_weak_references_callback_still_unwinds():
    body = "reference = weakref.ref(set(), lambda _: signal.raise_signal(signal.SIGTERM))"
    assert ending(body) == (143, "unwound\n", "")


def test_a_clean_up_that_blocks_is_given_up_but_not_in_the_middle_of_a_deferring_block():
    body = """
        signals._GRACE_S = 0.2
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            with signals.deferring_signals():
                time.sleep(0.6)
                print("written", flush=True)
            threading.Event().wait()
    """
    assert ending(body) == (143, "written\n", "")


def test_a_node_whose_output_nobody_reads_still_sees_the_end_of_its_input(programs):
    node = programs.ready(MLTOP, "node")
    size = fcntl.fcntl(node.stdout, fcntl.F_GETPIPE_SZ)
    fcntl.fcntl(node.stdin, fcntl.F_SETPIPE_SZ, 4 * size)
    ping = to_node(Ping(1.0))
    node.stdin.write(ping * (size // len(ping)))  # each answer is longer
    node.stdin.close()
    assert node.wait(30) == 0


def test_a_node_ends_under_a_launcher_that_ignores_and_blocks_sigterm(programs):
    def deafen():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    node = programs.ready(MLTOP, "node", preexec_fn=deafen)
    node.stdin.close()
    assert node.wait(30) == 0
