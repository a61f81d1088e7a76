"""PyTorch's profiler. It bypasses `torch.profiler`, which imports the compiler, waits for the GPU and parses."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from types import FrameType
from typing import Any

from . import cupti
from .main_thread import callers
from .profilers import BUSY, Profiler, Refusal

_PROFILING = ("torch/autograd/profiler.py", "torch/profiler/profiler.py")
# In the middle of these, a collective is in flight with its region open, or a module is half imported.
_UNSAFE_FILES = ("torch/distributed/distributed_c10d.py", "importlib._bootstrap>", "importlib._bootstrap_external>")
# Below these, C++ holds a region open. It must not end in a later capture than the one that it began in.
_IN_REGION = ("torch/autograd/function.py", "torch/_ops.py", "torch/_dynamo/eval_frame.py")
_REGION_S = 5

_stopped_in_region = False


class PyTorch(Profiler):
    """Records the thread that starts it, and autograd's. With `profile_all_threads`, running threads crash."""

    name = "pytorch"
    in_main_thread = True

    @staticmethod
    def is_loaded() -> bool:
        torch = sys.modules.get("torch")
        return torch is not None and not getattr(torch.__spec__, "_initializing", False) and hasattr(torch, "autograd")

    @staticmethod
    def uses_gpu() -> bool:
        return PyTorch.is_loaded() and bool(sys.modules["torch"].cuda.is_initialized())

    @staticmethod
    def has_model() -> bool:
        return PyTorch.is_loaded() and bool(_instances(sys.modules["torch"].nn.Parameter))

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self._module = self._torch.autograd.profiler
        self._on_gpu = self.uses_gpu()
        self._detaches = False

    def entry_points(self) -> list[tuple[Any, str]]:
        return [(self._module, "_prepare_profiler"), (self._module, "_enable_profiler")]

    def allows(self, frame: FrameType, *, starting: bool, waited_s: float) -> bool:
        global _stopped_in_region
        files = [caller.f_code.co_filename for caller in callers(frame)]
        if files[0].endswith(_UNSAFE_FILES) or any(file.endswith(_PROFILING) for file in files):
            return False
        # When backward returns, it puts back the profiler state that it found.
        if getattr(self._torch._C, "_current_graph_task_id", lambda: -1)() != -1:
            return False
        if self._on_gpu and self._torch.cuda.is_current_stream_capturing():
            return False
        in_region = any(file.endswith(_IN_REGION) for file in files)
        if starting:
            return not (_stopped_in_region and in_region and waited_s < _REGION_S)
        _stopped_in_region = in_region
        return True

    def prepare(self, folder: str) -> None:
        warming = (
            getattr(profile, "entered", False) and profile.kineto_results is None
            for profile in _instances(self._module.profile)
        )
        if self._torch.autograd._profiler_enabled() or any(warming):
            raise Refusal(BUSY)
        device: dict[str, object] = {}
        if self._on_gpu and self._torch.autograd.ProfilerActivity.CUDA in self._torch.autograd._supported_activities():
            if int((self._torch.version.cuda or "12").split(".")[0]) < 12 and _instances(self._torch.cuda.CUDAGraph):
                raise Refusal("It uses CUDA graphs, and with those the profiler of CUDA 11 can crash a job.")
            self._detaches = cupti.should_detach(self._torch)
            device = {"use_device": "cuda"} if self._torch.__version__ >= (2, 4) else {"use_cuda": True}
        self._profile = self._module.profile(use_kineto=True, record_shapes=True, **device)
        self._profile._prepare_trace()

    def start(self) -> None:
        self._profile._start_trace()
        distributed = self._torch.distributed
        if distributed.is_available() and distributed.is_initialized():
            metadata = f'{{"rank": {distributed.get_rank()}, "world_size": {distributed.get_world_size()}}}'
            self._torch.autograd._add_metadata_json("distributedInfo", metadata)

    def mark(self, name: str) -> None:
        autograd = self._torch.autograd  # unlike `record_function`, these pass by the job's dispatch modes
        autograd._record_function_with_args_exit(autograd._record_function_with_args_enter(name))

    def stop(self) -> None:
        with contextlib.ExitStack() as afterwards:
            try:
                self._end_regions()
                if self._detaches and (cause := cupti.why_not_detach(self._torch)):
                    self.note = f"Its kernel launches stay slower from now on: CUPTI is left attached, as {cause}."
                elif self._detaches:
                    afterwards.enter_context(cupti.detaching(self._torch))
            finally:
                self._profile.entered = False
                self._result = self._torch.autograd._disable_profiler()
                getattr(self._module, "_run_on_profiler_stop", lambda: None)()

    def write(self, folder: str) -> str:
        self._result.save(path := os.path.join(folder, "trace.json"))
        return path

    def disable_in_child(self) -> None:
        self._detaches = False  # a forked child cannot use CUDA
        self._torch.autograd._enable_record_function(False)

    def reset_in_child(self) -> None:
        self._torch.autograd._enable_record_function(True)
        if self._torch.autograd._profiler_enabled():  # only in the thread that forked
            self.stop()
            self.forget()

    def _end_regions(self) -> None:
        """End the open `record_function` regions. One that ended in a later capture would write to freed memory."""
        end = self._torch.ops.profiler._record_function_exit
        with self._torch._C.DisableTorchFunction(), self._torch._C._DisableTorchDispatch():
            for region in _instances(self._module.record_function):
                if isinstance(record := getattr(region, "record", None), self._torch.ScriptObject):
                    end._RecordFunction(record)


def _instances(kind: type) -> list[Any]:
    # Unlike `isinstance`, this runs no code of the objects, some of which are proxies that import or warn.
    return [referrer for referrer in gc.get_referrers(kind, *kind.__subclasses__()) if issubclass(type(referrer), kind)]
