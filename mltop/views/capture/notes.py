"""A capture in sentences: what was captured, and what went wrong."""

from mltop.model.capture import Capture, CapturedProcess
from mltop.model.units import plural, said_of
from mltop.views.capture.figures import exact_time
from mltop.views.capture.names import process_name, spans_hosts

_MOST_NAMED = 4  # of the processes with the same note
_FRAMEWORKS = {"pytorch": "PyTorch", "jax": "JAX", "tensorflow": "TensorFlow"}


def captured(capture: Capture) -> list[CapturedProcess]:
    return [each for each in capture.processes if each.state == "ok"]


def describe_capture(capture: Capture) -> str:
    """Return the headline of a capture in which at least one process was captured."""
    first, *others = processes = captured(capture)
    frameworks = " and ".join(sorted({_FRAMEWORKS.get(each.framework or "", "XLA") for each in processes}))
    window_s = max(each.window_s or 0 for each in processes)
    recorded = f"{exact_time(window_s) if window_s else 'nothing'} from the profiler of {frameworks}"
    if others:
        return f"{plural(len(processes), 'process' if first.pid else 'trace')}: {recorded}. Their times add up."
    paused = f" Starting, stopping and writing took {exact_time(first.paused_s)}." if first.paused_s else ""
    return f"{process_name(first, with_host=spans_hosts(capture))}: {recorded}.{paused}"


def notes(capture: Capture, *, remote: bool = False) -> list[tuple[str, str]]:
    """Return each distinct note of the processes, with its role. In a `remote` capture, a note names its host."""
    same: dict[tuple[str, str], list[CapturedProcess]] = {}
    for each in capture.processes:
        if each.detail:
            same.setdefault((each.detail, "dim" if each.state == "ok" else "warning"), []).append(each)
    with_host, found = remote or spans_hosts(capture), []
    for (detail, role), processes in same.items():
        names = ", ".join(process_name(each, with_host=with_host) for each in processes[:_MOST_NAMED])
        names += f" and {len(processes) - _MOST_NAMED:,} more" if len(processes) > _MOST_NAMED else ""
        named = f"{names}: {said_of(processes, detail)}"
        found.append((detail if role == "dim" and len(capture.processes) == 1 else named, role))
    return found
