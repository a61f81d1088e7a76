import psutil
import pytest

from tests.running import eventually, process, source, until
from tests.standin.amd import AmdMachine
from tests.standin.driver import GPU_IS_LOST, Fault, Gpu, Proc
from tests.standin.node import Node, client, patiently

pytestmark = pytest.mark.live


def states(snapshot):
    return [gpu["state"] for gpu in snapshot["gpus"]]


def assert_no_reader_is_left(node):
    def ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    readers = {call.pid for call in node.driver.calls("nvmlInit*")}
    assert readers
    eventually(lambda: all(map(ended, readers)))


def test_a_lost_gpu_keeps_its_row_and_costs_the_others_nothing(tmp_path, programs):
    pid = client(programs).pid
    node = Node(tmp_path, Gpu(faults={"*": Fault(GPU_IS_LOST)}), Gpu(util=50, processes=[Proc(pid)]))
    snapshot = node.snapshot()
    lost, healthy = snapshot["gpus"]
    assert (lost["state"], lost["util_pct"], lost["pids"]) == ("lost", None, None)
    assert (healthy["sm_active_pct"], healthy["pids"]) == (45, [pid])
    assert source(snapshot, "nvml")["detail"].startswith("GPU 0: ")
    assert node.table().count("fallen off the bus") == 1


# The second is first made by a one-shot's last read.
@pytest.mark.parametrize("call", ["nvmlDeviceGetPowerUsage", "nvmlGpmMetricsGet"])
def test_output_comes_while_a_call_hangs_and_no_child_is_left(tmp_path, call):
    node = Node(tmp_path, Gpu(faults={call: Fault(hang=True)}), Gpu(util=50), log_calls=True)
    snapshot = patiently(lambda: node.snapshot(stalled=["nvml"]), lambda each: states(each) == ["stalled", "ok"])
    assert states(snapshot) == ["stalled", "ok"]
    assert snapshot["gpus"][1]["util_pct"] == 50
    assert source(snapshot, "nvml")["state"] == "stalled"
    assert_no_reader_is_left(node)


def test_output_comes_while_the_start_hangs_and_no_child_is_left(tmp_path):
    node = Node(tmp_path, Gpu(), faults={"nvmlInit*": Fault(hang=True)}, log_calls=True)
    snapshot = patiently(lambda: node.snapshot(stalled=["nvml"]), lambda _: node.driver.calls("nvmlInit*"))
    assert (snapshot["gpus"], source(snapshot, "nvml")["state"]) == ([], "stalled")
    assert snapshot["host"]["memory_total_bytes"]
    assert_no_reader_is_left(node)


def test_a_watch_recovers_from_hangs_and_ends_on_a_signal_during_one(tmp_path, programs):
    gpu = Gpu(util=10)
    node = Node(tmp_path, gpu, faults={"nvmlInit*": Fault(hang=True)}, log_calls=True)
    watcher = node.watcher(programs)
    until(watcher, lambda each: source(each, "nvml")["state"] == "stalled")
    node.driver.faults = {}
    node.driver.save()
    until(watcher, lambda each: states(each) == ["ok"])

    def strike(faults, util, state):
        gpu.faults, gpu.util = faults, util
        node.driver.save()
        return until(watcher, lambda each: states(each) == [state])["gpus"][0]

    hang = {"*UtilizationRates": Fault(hang=True)}
    stalled = strike(hang, 90, "stalled")
    assert stalled["util_pct"] == 10 and stalled["age_s"] >= 1
    strike({}, 90, "ok")
    until(watcher, lambda each: each["gpus"][0]["util_pct"] == 90)
    strike(hang, 90, "stalled")
    watcher.terminate()
    assert watcher.wait(30) == 143
    assert_no_reader_is_left(node)


@pytest.mark.parametrize(
    ("call", "missing", "kept", "reason"),
    [
        ("nvmlDeviceGetPowerUsage", "power_w", "sm_active_pct", "detail"),
        ("nvmlGpmMetricsGet", "sm_active_pct", "power_w", "activity_detail"),
    ],
)
def test_a_crash_in_the_library_costs_a_one_shot_only_that_figure(tmp_path, programs, call, missing, kept, reason):
    pid = client(programs).pid
    node = Node(tmp_path, Gpu(util=80, processes=[Proc(pid)]), faults={call: Fault(crash=True)})
    snapshot = patiently(node.snapshot, lambda each: states(each) == ["ok"])
    (gpu,) = snapshot["gpus"]
    assert (gpu["state"], gpu["util_pct"], gpu[missing], gpu[kept]) == ("ok", 80, None, 72)
    assert f"crashed NVML in {call}" in gpu[reason]
    assert process(snapshot, pid)["gpus"]


def test_a_library_that_crashes_at_its_start_is_a_failed_source(tmp_path):
    snapshot = Node(tmp_path, Gpu(), faults={"nvmlInit*": Fault(crash=True)}).snapshot()
    assert (snapshot["gpus"], source(snapshot, "nvml")["state"]) == ([], "failed")
    assert "SIGSEGV" in source(snapshot, "nvml")["detail"]


def test_a_process_is_known_to_have_no_gpu_without_the_driver(tmp_path, programs):
    sleeper = programs.sleeper()
    node = Node(tmp_path, Gpu(), faults={"nvmlInit*": Fault(crash=True)})
    found = node.snapshot("--pid", sleeper.pid, "--no-stacks", "--duration", 0.3)
    assert process(found, sleeper.pid)["gpu_mapped"] is False


def test_while_the_library_keeps_crashing_every_gpu_keeps_its_index(tmp_path, programs):
    machine = AmdMachine(tmp_path)
    machine.add_radeon()
    node = Node(tmp_path, Gpu())
    watcher = node.watcher(programs, "--sysfs", machine.sysfs)
    until(watcher, lambda each: states(each) == ["ok", "ok"])
    node.driver.faults = {"*": Fault(crash=True)}
    node.driver.save()
    nvidia, amd = until(watcher, lambda each: source(each, "nvml")["state"] == "failed")["gpus"]
    assert (nvidia["state"], amd["vendor"], amd["index"]) == ("stalled", "amd", 1)
    assert "SIGSEGV" in nvidia["detail"]
