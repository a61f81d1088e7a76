"""What comes before every other case: which GPU this is, whether it is free, and whether mltop works here."""

import os
import platform
from collections.abc import Iterator

from tools.gpu_kit.results import Check, Results, check
from tools.gpu_kit.stage import Json, Stage

_BUSY_PCT, _BUSY_BYTES = 10, 2**30
_SMALLEST_CONTEXT_BYTES = 2**27
_LEAST_CPUS = 4  # a job, two samplers and the readers


class Setup:
    """Fills in the results' account of the machine, and decides whether the other cases may run."""

    def __init__(self, results: Results, even_if_busy: bool) -> None:
        self.may_go_on = False
        self._results, self._even_if_busy = results, even_if_busy

    def run(self, stage: Stage) -> Iterator[Check]:
        machine = self._results.machine
        machine.update(python=platform.python_version(), linux=platform.release(), cpus=len(os.sched_getaffinity(0)))
        torch = stage.launch("identify.py").wait_until_ready().facts
        stage.gpu.uuid = torch["uuid"]  # for the probe, whose answer then counts
        stage.gpu.simulated = torch["gpu"].startswith("Simulated")
        self._results.hardware = "simulated" if stage.gpu.simulated else "real"
        machine.update({name: torch[name] for name in ("torch", "cuda", "gpu")})

        nvml = stage.probe("identity", keep="nvml.json")
        stage.gpu.uuid = nvml.get("uuid") or torch["uuid"]
        machine.update(driver=nvml.get("driver"))
        stage.start_nvidia_smi("nvidia-smi.xml", "-q", "-x")
        yield check("NVML knows PyTorch's GPU", "error" not in nvml, nvml.get("error") or nvml["name"])
        if "error" in nvml:
            self._results.warnings.append("Without NVML, the kit cannot tell whether somebody else uses the GPU.")
        elif not (signs := signs_of_use(nvml)):
            stage.gpu.may_fill = not torch["unified"]
        elif self._even_if_busy:
            self._results.warnings.append(f"Somebody else uses the GPU ({signs}), which distorts the results.")
        else:
            remedy = "Choose another with CUDA_VISIBLE_DEVICES, or pass --even-if-busy."
            yield check("Nobody else uses the GPU", False, f"{signs}. {remedy}")
            return
        self.may_go_on = True
        if machine["cpus"] < _LEAST_CPUS:
            self._results.warnings.append(f"With only {machine['cpus']} CPUs, the kit can starve its own jobs.")

        doctor = stage.mltop("doctor", keep="doctor.json")
        for source in doctor["sources"]:
            if source["name"] in ("nvml", "stacks"):
                seen = source["detail"] or source["state"]
                yield check(f"`mltop doctor` finds that {source['name']} works", source["state"] == "ok", seen)


def signs_of_use(nvml: Json) -> str:
    """Describe what shows that a GPU is in use, if anything. In a container, NVML may hide the processes."""
    processes, utilization, memory = nvml["processes"], nvml["utilization"], nvml["memory"]
    used_bytes = memory["used"] if isinstance(memory, dict) else None
    signs = []
    if isinstance(processes, list) and processes:
        signs.append(f"compute processes: {len(processes)}")
    # A driver that is only starting up can show utilization too.
    may_have_context = used_bytes is None or used_bytes >= _SMALLEST_CONTEXT_BYTES
    if may_have_context and isinstance(utilization, dict) and utilization["gpu"] >= _BUSY_PCT:
        signs.append(f"utilization: {utilization['gpu']}%")
    if used_bytes and used_bytes >= _BUSY_BYTES:
        signs.append(f"memory in use: {used_bytes >> 20} MiB")
    return ", ".join(signs)
