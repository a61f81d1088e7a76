import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from tests.standin.driver import DRIVER_NOT_LOADED, Fault, Gpu

pytestmark = pytest.mark.slow

PARENT = """
import sys
from mltop.collectors.nvml.collector import NvmlCollector
collector = NvmlCollector()
print(collector.read(60)[0].gpu.util_pct, "pynvml" in sys.modules)
"""


def wait_for(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def hanging(start):
    return start(Gpu(faults={"*PowerUsage": Fault(hang=True)}))


def test_the_parent_never_imports_pynvml(start):
    start(Gpu(util=42))
    done = subprocess.run([sys.executable, "-c", PARENT], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("42.0 False\n", "")


def test_modules_in_the_working_directory_are_not_imported(start, tmp_path, monkeypatch):
    project = tmp_path / "project"
    (project / "mltop").mkdir(parents=True)
    for name in ("pynvml", "random", "queue", "linecache", "msgspec", "sitecustomize", "mltop/__init__"):
        (project / f"{name}.py").write_text("import os; os._exit(7)")
    node = start(Gpu(util=42))
    with monkeypatch.context() as inside:
        inside.chdir(project)
        inside.setenv("PYTHONPATH", ":.")
        inside.setattr(sys, "path", ["", str(project), *sys.path])
        readings = node.read()
    assert readings[0].gpu.util_pct == 42


def test_what_the_library_prints_reaches_neither_the_protocol_nor_the_terminal(start, capfd):
    node = start(Gpu(util=42))
    node.read()
    [child] = node.children()
    assert [os.readlink(f"/proc/{child}/fd/{fd}") for fd in (1, 2)] == [os.devnull] * 2
    assert capfd.readouterr() == ("", "")


def test_the_child_is_out_of_reach_of_the_terminal_and_lists_gpus_rather_than_mps_domains(start, monkeypatch):
    monkeypatch.setenv("NVML_MPS_DEVICE_ENUMERATION", "1")
    node = start()
    node.read()
    [child] = node.children()
    assert os.getsid(child) == child
    assert b"NVML_MPS_DEVICE_ENUMERATION" not in Path(f"/proc/{child}/environ").read_bytes()


def test_no_child_stays_after_a_failed_start(start):
    node = start(faults={"nvmlInit*": Fault(DRIVER_NOT_LOADED)})
    node.gap()
    wait_for(lambda: not is_running(node.children()[0]))


def test_a_child_that_is_killed_is_replaced(start):
    node = start()
    node.read()
    os.kill(node.children()[0], signal.SIGKILL)
    wait_for(lambda: not is_running(node.children()[0]))
    assert node.gap().state == "failed"
    node.until(lambda readings: readings[0].gpu.state == "ok")
    assert len(node.children()) == 2


def test_closing_from_another_thread_ends_a_read_that_hangs_and_reaps_the_child(start):
    node = hanging(start)

    def close():
        wait_for(lambda: node.driver.calls("*PowerUsage"))
        node.collector.close()

    closer = threading.Thread(target=close)
    closer.start()
    assert "closed" in node.gap(120).detail
    closer.join()
    wait_for(lambda: not Path(f"/proc/{node.children()[0]}").exists())
    assert "closed" in node.gap().detail
    assert len(node.children()) == 1


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP], ids=lambda ending: ending.name)
def test_a_child_that_hangs_does_not_outlive_its_parent(start, ending):
    node = hanging(start)
    with subprocess.Popen([sys.executable, "-c", PARENT]) as parent:
        try:
            wait_for(lambda: node.driver.calls("*PowerUsage"))
            parent.send_signal(ending)
            wait_for(lambda: not is_running(node.children()[0]))
        finally:
            parent.kill()


def test_the_child_ends_with_the_thread_that_reads_even_while_its_pipe_stays_open(start):
    node = start()
    reader = threading.Thread(target=node.read)
    reader.start()
    reader.join()
    wait_for(lambda: not is_running(node.children()[0]))


def test_a_child_that_hangs_ends_with_its_pipe_even_while_its_parent_lives(start):
    node = hanging(start)
    script = """
import sys
from mltop.collectors.nvml.process import ChildProcess
from mltop.collectors.nvml.protocol import Request
child = ChildProcess()
while not list(child.receive(1)): pass
child.send(Request((0,), frozenset()))
sys.stdin.read()
child.disconnect()
print(child.wait(20))
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        wait_for(lambda: node.driver.calls("*PowerUsage"))
        assert parent.communicate(timeout=60)[0] == b"0\n"
