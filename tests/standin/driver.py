"""A stand-in NVIDIA driver: a `libnvidia-ml.so.1` that the real pynvml loads and that a test steers.

    driver = Driver(tmp_path, gpus=[Gpu(util=97, processes=[Proc(pid, memory=8 * GIB, sm_util=95)]), Gpu()])
    program = subprocess.Popen([...], env={**os.environ, **driver.env})

    driver.gpus[0].xids.append(79)
    driver.gpus[0].faults["*"] = Fault(error=GPU_IS_LOST)
    driver.save()  # the program sees this from its next NVML call on

The figures and their defaults are in hardware.py; cards.py takes them from `nvidia-smi -q -x` output. Run the program
in a subprocess: the loader reads LD_LIBRARY_PATH at startup, and pynvml keeps its library for good.

Globs, in `faults` and in `without`, match C symbols, which are not always pynvml's names: `nvmlInit()` calls
`nvmlInitWithFlags`, and many others add `_v2` or `_v3`. End a glob with `*` to be safe. `driver.faults` strike every
call, init included; a GPU's faults strike the calls about that GPU or its MIG devices, handle lookups included.
"""

import os
import shutil
import time
import uuid
from collections.abc import Iterable
from dataclasses import KW_ONLY, InitVar, dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from tests.standin import library, scenario
from tests.standin.hardware import AUTO, GIB, MIB, Auto, Fault, Gpm, Gpu, Mig, Proc, Sample

__all__ = ["AUTO", "GIB", "MIB", "Call", "Driver", "Fault", "Gpm", "Gpu", "Mig", "Proc", "Sample"]

UNINITIALIZED = 1
INVALID_ARGUMENT = 2
NOT_SUPPORTED = 3
NO_PERMISSION = 4
NOT_FOUND = 6
INSUFFICIENT_SIZE = 7
DRIVER_NOT_LOADED = 9
TIMEOUT = 10
FUNCTION_NOT_FOUND = 13
GPU_IS_LOST = 15
RESET_REQUIRED = 16
LIB_RM_VERSION_MISMATCH = 18
ARGUMENT_VERSION_MISMATCH = 25
DEPRECATED = 26
UNKNOWN = 999

NEWER_THAN_EARLY_535 = ("nvmlDeviceGetRunningProcessDetailList", "nvmlDeviceGetTemperatureV")


class Call(NamedTuple):
    function: str
    gpu: int | None
    pid: int


@dataclass(slots=True)
class Driver:
    folder: Path  # gets a subfolder `nvml-standin`
    gpus: list[Gpu] = field(default_factory=lambda: [Gpu()])
    _: KW_ONLY
    without: InitVar[Iterable[str]] = ()  # globs of symbols that the library lacks
    faults: dict[str, Fault] = field(default_factory=dict)
    driver_version: str | bytes | None = "580.65.06"
    nvml_version: str | bytes | Auto | None = AUTO
    cuda_version: int | None = 13000
    early_535: bool = False  # `_v3` process lists have 32-byte entries, and newer symbols are missing
    log_calls: bool = False
    _next_serial: int = field(default=0, init=False, repr=False)

    def __post_init__(self, without: Iterable[str]) -> None:
        hidden = frozenset([*without, *(NEWER_THAN_EARLY_535 if self.early_535 else ())])
        self._home.mkdir(parents=True, exist_ok=True)
        self._log.write_text("")
        installed = self._home / library.SONAME
        installed.unlink(missing_ok=True)  # writing over it would crash a program that has it loaded
        shutil.copy(library.link(hidden), installed)
        self.save()

    @property
    def env(self) -> dict[str, str]:
        """The variables that make a program use this driver."""
        folders = filter(None, [str(self._home), os.environ.get("LD_LIBRARY_PATH")])
        return {"LD_LIBRARY_PATH": ":".join(folders), "NVML_STANDIN_SCENARIO": str(self._home / "scenario")}

    def save(self) -> None:
        """Publish all changes at once."""
        for gpu in self.gpus:
            self._identify(gpu)
        draft = self._home / "scenario.draft"
        draft.write_text(scenario.render(self._system(), self.faults, self.gpus))
        # The library watches this time, and the file system's own clock is too coarse for two quick saves.
        os.utime(draft, ns=(time.time_ns(),) * 2)
        draft.replace(self._home / "scenario")

    def calls(self, glob: str = "*") -> list[Call]:
        """The calls made so far, oldest first. A call is logged as it starts, so one that hangs is included."""
        if not self.log_calls:
            raise ValueError("calls are logged only with log_calls=True")
        rows = (line.split() for line in self._log.read_text().split("\n")[:-1])
        calls = (Call(function, None if gpu == "-1" else int(gpu), int(pid)) for function, gpu, pid in rows)
        return [call for call in calls if fnmatchcase(call.function, glob)]

    @property
    def _home(self) -> Path:
        return Path(self.folder).absolute() / "nvml-standin"

    @property
    def _log(self) -> Path:
        return self._home / "calls"

    def _system(self) -> dict:
        nvml_version = self.nvml_version
        if nvml_version is AUTO:
            known = isinstance(self.driver_version, str) and self.cuda_version
            nvml_version = f"{self.cuda_version // 1000}.{self.driver_version}" if known else None
        return {
            "driver_version": self.driver_version,
            "nvml_version": nvml_version,
            "cuda_version": self.cuda_version,
            "early_535": self.early_535,
            "call_log": os.fsencode(self._log) if self.log_calls else None,
        }

    def _identify(self, gpu: Gpu) -> None:
        """Identities are the same in every run, and stay with a GPU when the list is reordered."""
        if AUTO in (gpu.uuid, gpu.pci_bus_id, gpu.minor):
            serial = self._next_serial
            self._next_serial += 1
            domain, bus = divmod(0x18 + 3 * serial, 256)
            identity = {"uuid": _uuid("GPU", serial), "pci_bus_id": f"{domain:08X}:{bus:02X}:00.0", "minor": serial}
            for name, value in identity.items():
                if getattr(gpu, name) is AUTO:
                    setattr(gpu, name, value)
        for mig in gpu.migs:
            if mig.uuid is AUTO:
                mig.uuid = _uuid("MIG", gpu.uuid, gpu.pci_bus_id, mig.gpu_instance_id, mig.compute_instance_id)


def _uuid(prefix: str, *seed) -> str:
    return f"{prefix}-{uuid.uuid5(uuid.NAMESPACE_OID, repr(seed))}"
