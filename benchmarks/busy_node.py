"""A simulated node: eight stand-in GPUs whose figures change each second, with real processes on them."""

import contextlib
import random
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

from tests.standin.driver import GIB, Driver, Gpu, Proc

GPUS = 8


@contextlib.contextmanager
def busy_node(count, *, awake=False):
    """The processes sleep, or if `awake`, run for a moment twice a second. Each is then read in every tick."""
    program, *arguments = ("tail", "-f", "-s", "0.5", "/dev/null") if awake else ("sleep", "infinity")
    program, ended = shutil.which(program), threading.Event()
    with contextlib.ExitStack() as cleanup:
        gpus = [Gpu() for _ in range(GPUS)]
        for number in range(count):
            title = f"python train.py --config configs/run{number}.yaml --lr 3e-4 --batch-size 64"
            process = cleanup.enter_context(subprocess.Popen([title, *arguments], executable=program))
            cleanup.callback(process.kill)
            gpus[number % GPUS].processes.append(Proc(process.pid, memory=64 * GIB * GPUS // count, sm_util=1))
        driver = Driver(Path(cleanup.enter_context(tempfile.TemporaryDirectory())), gpus)
        changing = threading.Thread(target=_keep_changing, args=(driver, ended))
        changing.start()
        cleanup.callback(changing.join)
        cleanup.callback(ended.set)
        yield driver


def _keep_changing(driver, ended):
    chance = random.Random(0)
    while True:
        for gpu in driver.gpus:
            gpu.util, gpu.memory_util = chance.randint(70, 100), chance.randint(30, 60)
            gpu.power_mw, gpu.temperature_c = chance.randint(450_000, 690_000), chance.randint(60, 70)
            for process in gpu.processes:
                process.sm_util = chance.randint(1, 25)
        driver.save()
        if ended.wait(1):
            return
