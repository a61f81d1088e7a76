"""What the state rules read from a real job, held still so that its step is exact."""

import signal

from tests.collectors.interpreter.reading import searching
from tests.jobs.timers import read_steps

LOADER = {"num_workers": 0, "persistent_workers": False, "pin_memory": False}


def read_stopped(job, timers):
    """Returns the values with the source and the step, and the number of steps that the job has timed."""
    job.send_signal(signal.SIGUSR1)
    assert job.stdout.readline() == b"stopped\n"
    with searching(job.pid) as look:
        found = look()
        step = found.read_step and found.read_step()
    return found.values.values | {"source": found.values.source, "step": step}, len(read_steps(timers))
