"""Real processes on stand-in GPUs. With `--gpu`, mltop lists and samples these and nobody else's."""

import sys

from tests.running import MLTOP
from tests.standin.driver import Driver, Gpu, Proc

# Inside a container, a PID from the driver is believed only of a process that has a framework's library mapped.
_SLEEPER = """\
import mmap, pathlib
with pathlib.Path(__file__).with_name("libtorch_cpu.so").open("rb") as library:
    mapped = mmap.mmap(library.fileno(), 0, prot=mmap.PROT_READ)
print(flush=True)
input()
"""


class Node:
    def __init__(self, folder, programs, terminal):
        self._folder, self._programs, self._terminal = folder, programs, terminal
        (folder / "libtorch_cpu.so").write_bytes(b"\0")
        (folder / "sleeper.py").write_text(_SLEEPER)
        self.driver = None

    def sleeper(self, *arguments, **options):
        return self._programs.ready(sys.executable, "-S", self._folder / "sleeper.py", *arguments, **options)

    def terminal(self, *processes, size=(80, 24), **driver):
        """Its driver has a GPU for each process."""
        gpus = [Gpu(util=97, processes=[Proc(each.pid, sm_util=95)]) for each in processes]
        self.driver = Driver(self._folder, gpus, **driver)
        return self._terminal(*size, env=self.driver.env)

    def command(self, *arguments):
        return MLTOP, "--gpu", ",".join(map(str, range(len(self.driver.gpus)))), "--interval", "0.3", *arguments

    def watch(self, process, *arguments, **options):
        """A terminal with mltop running in it, once that shows the process."""
        tmux = self.terminal(process, **options)
        tmux.run(*self.command(*arguments))
        tmux.wait_for(rf"(│> +|› ){process.pid} ")
        return tmux
