"""Runs the built kit on a simulated GPU, in a network namespace without a route to anywhere.

A whole rehearsal: python -m tests.gpu_kit.rehearsal [OPTIONS OF THE KIT]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import needs
from tests.standin.cuda import Load, SimulatedNode
from tools.gpu_kit.build import build

# Loopback is down in a new namespace, and up on any machine.
_OFFLINE = "unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"


def build_for(python, folder):
    """Builds the kit for that interpreter, and returns its path."""
    ask = "import platform, sys; print('%d.%d' % sys.version_info[:2], platform.machine())"
    return build(*subprocess.check_output([python, "-c", ask], text=True).split(), folder)


def simulated_gpu(folder):
    """Its smallest kernels are shorter than their launch. What spins is one thread, and not a collective."""
    loads = {"waiting": Load(sm=1, tensor=0, dram=0, power_w=125), "elementwise": Load(90, 0, 85, 450)}
    return SimulatedNode(folder, loads=loads, matmul=5e-6, elementwise=3e-6, copy=5e-6)


def offline_command(kit, *arguments):
    needs.namespaces()
    needs.program("ip")
    return [*_OFFLINE, needs.cuda_python(), kit, *arguments]


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)  # one case reads the stand-in NVML as another user
        kit = build_for(needs.cuda_python(), Path(folder))
        with simulated_gpu(Path(folder)) as node:
            return subprocess.call(offline_command(kit, *sys.argv[1:]), env=os.environ | node.job_env)


if __name__ == "__main__":
    sys.exit(main())
