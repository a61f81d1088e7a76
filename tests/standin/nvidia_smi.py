"""A stand-in `nvidia-smi`."""

import os
import shlex

from tests.standin.fabric import write
from tests.standin.hardware import AUTO


def report(*gpus):
    """A synthetic `-q -x` document that agrees with these stand-in GPUs."""
    return f"<nvidia_smi_log>{''.join(map(_gpu, gpus))}</nvidia_smi_log>"


def install(folder, document="", then=""):
    """Returns the variables that put it on PATH. It prints `document` and runs the shell command `then`."""
    home = update(folder, document)
    program = home / "nvidia-smi"
    program.write_text(f'#!/bin/sh\n[ "$*" = "-q -x" ] || exit 2\ncat {shlex.quote(str(home / "report"))}\n{then}\n')
    program.chmod(0o755)
    return {"PATH": f"{home}:{os.environ['PATH']}"}


def update(folder, document):
    """Replaces what the installed one prints, and returns the folder that it is in."""
    return write(folder / "nvidia-smi-standin", {"report": document})


def _gpu(gpu):
    used = sum(process.memory for process in gpu.processes) if gpu.memory_used is AUTO else gpu.memory_used
    return f"""<gpu><product_name>{gpu.name}</product_name><uuid>{gpu.uuid}</uuid><fan_speed>N/A</fan_speed>
    <fb_memory_usage><total>{gpu.memory_total >> 20} MiB</total><used>{used >> 20} MiB</used></fb_memory_usage>
    <utilization><gpu_util>{gpu.util} %</gpu_util><memory_util>{gpu.memory_util} %</memory_util></utilization>
    <temperature><gpu_temp>{gpu.temperature_c} C</gpu_temp></temperature>
    <gpu_power_readings><average_power_draw>{gpu.power_mw / 1000} W</average_power_draw>
    <current_power_limit>{gpu.power_limit_mw / 1000} W</current_power_limit></gpu_power_readings>
    <clocks><sm_clock>{gpu.sm_clock_mhz} MHz</sm_clock><mem_clock>{gpu.memory_clock_mhz} MHz</mem_clock></clocks>
    <max_clocks><sm_clock>{gpu.max_sm_clock_mhz} MHz</sm_clock></max_clocks>
    <pci><pci_gpu_link_info><link_widths><max_link_width>{gpu.max_pcie_width}x</max_link_width></link_widths>
    </pci_gpu_link_info></pci></gpu>"""
