"""The interface to a framework's profiler, and those of JAX and TensorFlow. No framework is imported here."""

from __future__ import annotations

import glob
import os
import sys
from types import FrameType
from typing import Any


class Refusal(Exception):
    """A capture is not possible. The message says why, as a sentence for the user."""


BUSY = "It is already being profiled, by its own code or by another capture. Try again when that has ended."


class Profiler:
    name = ""
    in_main_thread = False
    note = ""  # what the user should know once it has stopped

    def entry_points(self) -> list[tuple[Any, str]]:
        """Return the owner and name of each function with which the job would start its own profiler."""
        raise NotImplementedError

    def allows(self, frame: FrameType, *, starting: bool, waited_s: float) -> bool:
        """Return whether the main thread may start or stop the profiler at this frame."""
        return True

    def prepare(self, folder: str) -> None:
        raise NotImplementedError

    def start(self) -> None:
        raise NotImplementedError

    def mark(self, name: str) -> None:
        """Put an empty region of that name into the trace."""
        raise NotImplementedError

    def stop(self) -> None:
        raise NotImplementedError

    def write(self, folder: str) -> str:
        """Write the trace into `folder`, and return its path."""
        raise NotImplementedError

    def forget(self) -> None:
        """Free what was recorded."""
        vars(self).clear()

    def disable_in_child(self) -> None:
        """Stop recording in a child that was forked during the capture."""

    def reset_in_child(self) -> None:
        """Undo `disable_in_child`, because that child is about to start its own profiler."""


class Jax(Profiler):
    name = "jax"

    @staticmethod
    def is_in_use() -> bool:
        return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))

    def __init__(self) -> None:
        self._module = sys.modules["jax._src.profiler"]
        self._xla = getattr(self._module, "_profiler", None) or self._module.xla_client.profiler
        self._open = self._xla.ProfilerSession

    def entry_points(self) -> list[tuple[Any, str]]:
        return [(self._xla, "ProfilerSession")]

    def prepare(self, folder: str) -> None:
        if self._module._profile_state.profile_session is not None:
            raise Refusal(BUSY)

    def start(self) -> None:
        options = self._xla.ProfileOptions()
        options.python_tracer_level, options.enable_hlo_proto = 0, False
        self._session = self._open(options)

    def mark(self, name: str) -> None:
        with self._xla.TraceMe(name):
            pass

    def stop(self) -> None:
        self._trace = self._session.stop()

    def write(self, folder: str) -> str:
        with open(os.path.join(folder, "trace"), "wb") as file:
            file.write(self._trace)
        return file.name


class TensorFlow(Profiler):
    name = "tensorflow"

    @staticmethod
    def is_in_use() -> bool:
        """Return whether TensorFlow has run anything. Many programs import it only to write summaries."""
        context = getattr(sys.modules.get("tensorflow.python.eager.context"), "_context", None)
        return bool(context and (context._initialized or not context.executing_eagerly()))

    def __init__(self) -> None:
        self._module = sys.modules["tensorflow.python.profiler.profiler_v2"]
        self._open = self._module._pywrap_profiler.ProfilerSession

    def entry_points(self) -> list[tuple[Any, str]]:
        return [(self._module._pywrap_profiler, "ProfilerSession")]

    def prepare(self, folder: str) -> None:
        if self._module._profiler is not None:
            raise Refusal(BUSY)
        self._folder = folder

    def start(self) -> None:
        self._session = self._open()
        self._session.start(self._folder, {})

    def mark(self, name: str) -> None:
        sys.modules["tensorflow.python.profiler.trace"]._pywrap_traceme.TraceMe(name).Stop()

    def stop(self) -> None:
        self._session.export_to_tb()

    def write(self, folder: str) -> str:
        (path,) = glob.glob(os.path.join(glob.escape(folder), "plugins/profile/*/*.xplane.pb"))
        return path
