"""The stand-in driver, as the real pynvml sees it."""

import ctypes
import json
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pynvml as nv
import pytest

from tests.standin import cards
from tests.standin.driver import (
    ARGUMENT_VERSION_MISMATCH,
    DRIVER_NOT_LOADED,
    FUNCTION_NOT_FOUND,
    GIB,
    GPU_IS_LOST,
    INSUFFICIENT_SIZE,
    INVALID_ARGUMENT,
    MIB,
    NO_PERMISSION,
    NOT_FOUND,
    NOT_SUPPORTED,
    TIMEOUT,
    UNINITIALIZED,
    UNKNOWN,
    Call,
    Driver,
    Fault,
    Gpm,
    Gpu,
    Mig,
    Proc,
    Sample,
)

pytestmark = pytest.mark.slow

ALL_LINKS = NO_INSTANCE = 0xFFFFFFFF
CHILD = """
import pickle, sys
from tests.standin import test_driver
name, driver = pickle.load(sys.stdin.buffer)
test_driver.nv.nvmlInit()
test_driver.BODIES[name](driver)
"""
BODIES = {}


def with_driver(*gpus, returncode=0, **options):
    """Runs the test's body in a subprocess of its own, after nvmlInit, with a Driver of these GPUs."""

    def decorate(body):
        BODIES[body.__name__] = body

        def test(tmp_path):
            driver = Driver(tmp_path, list(gpus) or [Gpu()], **options)
            result = run(driver, "-c", CHILD, input=pickle.dumps((body.__name__, driver)))
            assert result.returncode == returncode, result.stderr.decode()

        return test

    return decorate


def run(driver, *arguments, **options):
    root = Path(__file__).parents[2]
    env = {**os.environ, **driver.env}
    return subprocess.run([sys.executable, *arguments], env=env, cwd=root, capture_output=True, timeout=60, **options)


def gpu(index=0):
    return nv.nvmlDeviceGetHandleByIndex(index)


def error_of(function, *arguments):
    try:
        function(*arguments)
    except nv.NVMLError as error:
        return error.value
    return None


def gpm_metrics(take, ids, interval_s=0.11):
    older, newer = nv.nvmlGpmSampleAlloc(), nv.nvmlGpmSampleAlloc()
    take(older)
    time.sleep(interval_s)
    take(newer)
    request = nv.c_nvmlGpmMetricsGet_t(version=1, numMetrics=len(ids), sample1=older, sample2=newer)
    for position, metric in enumerate(ids):
        request.metrics[position].metricId = metric
    nv.nvmlGpmMetricsGet(request)
    return [(m.nvmlReturn, None if m.nvmlReturn else m.value) for m in request.metrics[: len(ids)]]


@with_driver()
def test_init_is_counted_and_does_not_survive_a_fork(driver):
    if not (child := os.fork()):
        os._exit(error_of(nv.nvmlDeviceGetCount) or 0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == UNINITIALIZED
    nv.nvmlInit()
    nv.nvmlShutdown()
    assert (nv.nvmlSystemGetNVMLVersion(), nv.nvmlSystemGetCudaDriverVersion()) == ("13.580.65.06", 13000)
    nv.nvmlShutdown()
    assert error_of(nv.nvmlDeviceGetCount) == UNINITIALIZED
    driver.faults["nvmlInit*"] = Fault(error=DRIVER_NOT_LOADED)
    driver.save()
    assert error_of(nv.nvmlInit) == DRIVER_NOT_LOADED


@with_driver(Gpu(name=b"\xf8 100%\n", fan=None))
def test_bad_calls_and_missing_figures_are_errors(driver):
    assert error_of(gpu, 1) == INVALID_ARGUMENT
    assert error_of(nv.nvmlDeviceGetPowerUsage, ctypes.c_void_p(8)) == INVALID_ARGUMENT
    assert nv.nvmlLib.nvmlDeviceGetPowerUsage(gpu(), None) == INVALID_ARGUMENT
    assert error_of(nv.nvmlDeviceGetMemoryInfo, gpu(), 2) == ARGUMENT_VERSION_MISMATCH
    assert error_of(nv.nvmlDeviceGetFanSpeed, gpu()) == NOT_SUPPORTED
    name = ctypes.create_string_buffer(8)
    assert nv.nvmlLib.nvmlDeviceGetName(gpu(), name, 7) == INSUFFICIENT_SIZE
    assert (nv.nvmlLib.nvmlDeviceGetName(gpu(), name, 8), name.value) == (0, b"\xf8 100%\n")


@with_driver(Gpu(memory_used=19818 * MIB, ecc_uncorrected=2, remap_pending=True, pcie_rx_kb_s=7, nvlinks_down=[1]))
def test_figures_follow_the_scenario(driver):
    assert nv.nvmlDeviceGetMemoryInfo(gpu(), nv.nvmlMemory_v2).used == 19818 * MIB
    assert nv.nvmlDeviceGetMemoryInfo(gpu()).used == (19818 + 479) * MIB
    assert nv.nvmlDeviceGetTotalEccErrors(gpu(), nv.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nv.NVML_VOLATILE_ECC) == 2
    assert nv.nvmlDeviceGetRemappedRows(gpu()) == (0, 0, 1, 0)
    assert [nv.nvmlDeviceGetNvLinkState(gpu(), link) for link in range(3)] == [1, 0, 1]
    started = time.monotonic()
    assert nv.nvmlDeviceGetPcieThroughput(gpu(), nv.NVML_PCIE_UTIL_RX_BYTES) == 7
    assert time.monotonic() - started >= 0.02
    for celsius in range(50, 90):
        driver.gpus[0].temperature_c = celsius
        driver.save()
        assert nv.nvmlDeviceGetTemperatureV(gpu(), 0) == nv.nvmlDeviceGetTemperature(gpu(), 0) == celsius


@with_driver(*(Gpu(processes=[Proc(pid, sm_util=1) for pid in range(1, 101)]) for _ in range(64)))
def test_a_large_machine_has_distinct_gpus(driver):
    handles = [gpu(index) for index in range(nv.nvmlDeviceGetCount())]
    assert len({nv.nvmlDeviceGetUUID(handle) for handle in handles}) == 64
    assert len({nv.nvmlDeviceGetPciInfo(handle).busId for handle in handles}) == 64
    assert sum(len(nv.nvmlDeviceGetComputeRunningProcesses(handle)) for handle in handles) == 6400
    assert nv.nvmlDeviceGetIndex(nv.nvmlDeviceGetHandleByUUID(driver.gpus[63].uuid)) == 63


@with_driver(Gpu(processes=[Proc(1, kind="C+G"), Proc(2, memory=None), Proc(3, kind="M")]))
def test_processes_are_in_their_lists(driver):
    compute = [(p.pid, p.usedGpuMemory, p.gpuInstanceId) for p in nv.nvmlDeviceGetComputeRunningProcesses(gpu())]
    assert compute == [(1, GIB, NO_INSTANCE), (2, None, NO_INSTANCE)]
    assert [p.pid for p in nv.nvmlDeviceGetGraphicsRunningProcesses_v2(gpu())] == [1]
    assert [p.pid for p in nv.nvmlDeviceGetMPSComputeRunningProcesses(gpu())] == [3]
    v1_entries = (ctypes.c_uint * 8)()
    assert nv.nvmlLib.nvmlDeviceGetComputeRunningProcesses(gpu(), ctypes.byref(ctypes.c_uint(2)), v1_entries) == 0
    assert v1_entries[::4] == [1, 2]


@with_driver(Gpu(processes=[Proc(11), Proc(12)]), early_535=True, without=["nvmlGpm*"])
def test_an_early_535_library_garbles_v3_and_lacks_symbols(driver):
    assert [p.pid for p in nv.nvmlDeviceGetComputeRunningProcesses_v2(gpu())] == [11, 12]
    assert [p.pid for p in nv.nvmlDeviceGetComputeRunningProcesses_v3(gpu())] == [11, 0]
    assert error_of(nv.nvmlGpmSampleAlloc) == error_of(nv.nvmlDeviceGetTemperatureV, gpu(), 0) == FUNCTION_NOT_FOUND


@with_driver(Gpu(processes=[Proc(1, sm_util=80), Proc(2)], samples=[Sample(0, sm_util=250, age_s=30)]))
def test_utilization_samples_honour_since(driver):
    def samples(since_s):
        return [(s.pid, s.smUtil) for s in nv.nvmlDeviceGetProcessUtilization(gpu(), int(since_s * 1e6))]

    assert samples(0) == [(1, 80), (0, 250)]
    assert samples(time.time() - 10) == [(1, 80)]
    assert error_of(samples, time.time() + 10) == NOT_FOUND
    driver.gpus[0].ignore_since = True
    driver.save()
    assert samples(time.time() - 10) == [(1, 80), (0, 250)]


@with_driver(Gpu(nvlinks=4, nvlink_tx_kib_s=1_000_000, recovery_action=None))
def test_nvlink_counters_grow_at_their_rate_and_stop_without_a_jump(driver):
    def read(scope=ALL_LINKS):
        (field,) = nv.nvmlDeviceGetFieldValues(gpu(), [(138, scope)])
        return field.value.ullVal

    assert [f.nvmlReturn for f in nv.nvmlDeviceGetFieldValues(gpu(), [82, 91, 230, (139, 4)])] == [0, 0, 3, 2]
    started, first = time.time(), read()
    time.sleep(0.1)
    driver.gpus[0].nvlink_tx_kib_s = 0
    driver.save()
    assert 99_000 <= read() - first <= (time.time() - started) * 1_000_000
    assert read(scope=0) == read() // 4


@with_driver(
    Gpu(util=100, gpm=Gpm(sm=61.5, occupancy=math.nan, tensor=None, errors={10: NO_PERMISSION})),
    Gpu(gpm=Gpm(sample_error=UNKNOWN)),
    Gpu(gpm=None),
)
def test_gpm_needs_two_samples_far_enough_apart(driver):
    def take(sample):
        nv.nvmlGpmSampleGet(gpu(), sample)

    occupancy, *others = gpm_metrics(take, [3, 1, 2, 5, 10])
    assert math.isnan(occupancy[1])
    assert others == [(0, 100), (0, 61.5), (NOT_SUPPORTED, None), (NO_PERMISSION, None)]
    assert error_of(gpm_metrics, take, [2], 0) == INVALID_ARGUMENT
    assert [nv.nvmlGpmQueryDeviceSupport(gpu(index)).isSupportedDevice for index in range(3)] == [1, 1, 0]
    sample = nv.nvmlGpmSampleAlloc()
    assert error_of(nv.nvmlGpmSampleGet, gpu(1), sample) == UNKNOWN
    assert [error_of(nv.nvmlGpmSampleFree, sample) for _ in range(2)] == [None, INVALID_ARGUMENT]


@with_driver(Gpu(migs=[Mig(2), Mig(9, slot=3, processes=[Proc(7)], gpm=Gpm(sm=40))]))
def test_mig_devices_have_their_own_figures(driver):
    slots = range(nv.nvmlDeviceGetMaxMigDeviceCount(gpu()))
    assert [slot for slot in slots if error_of(nv.nvmlDeviceGetMigDeviceHandleByIndex, gpu(), slot) is None] == [0, 3]
    mig = nv.nvmlDeviceGetMigDeviceHandleByIndex(gpu(), 3)
    assert nv.nvmlDeviceIsMigDeviceHandle(mig) and not nv.nvmlDeviceIsMigDeviceHandle(gpu())
    assert nv.nvmlDeviceGetUUID(nv.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(mig)) == driver.gpus[0].uuid
    assert (nv.nvmlDeviceGetGpuInstanceId(mig), nv.nvmlDeviceGetMemoryInfo(mig).used) == (9, GIB)
    assert [(p.pid, p.gpuInstanceId) for p in nv.nvmlDeviceGetComputeRunningProcesses(gpu())] == [(7, 9)]
    assert gpm_metrics(lambda sample: nv.nvmlGpmMigSampleGet(gpu(), 9, sample), [2]) == [(0, 40)]
    assert error_of(nv.nvmlDeviceGetUtilizationRates, gpu()) == NOT_SUPPORTED
    assert error_of(nv.nvmlDeviceGetProcessUtilization, gpu(), 0) == NOT_SUPPORTED
    driver.gpus[0].mig_privileged = False
    driver.save()
    assert [error_of(nv.nvmlDeviceGetMemoryInfo, handle) for handle in (gpu(), mig)] == [NO_PERMISSION, None]


@with_driver(Gpu(), Gpu(xids=[13]))
def test_only_xids_after_registration_are_delivered(driver):
    events = nv.nvmlEventSetCreate()
    assert error_of(nv.nvmlDeviceRegisterEvents, gpu(1), 0x88, events) == NOT_SUPPORTED
    nv.nvmlDeviceRegisterEvents(gpu(1), nv.nvmlEventTypeXidCriticalError, events)
    assert error_of(nv.nvmlEventSetWait_v2, events, 20) == TIMEOUT
    driver.gpus[1].xids.append(79)
    threading.Timer(0.05, driver.save).start()
    event = nv.nvmlEventSetWait_v2(events, 30_000)
    assert (nv.nvmlDeviceGetIndex(event.device), event.eventData) == (1, 79)
    nv.nvmlEventSetFree(events)
    assert error_of(nv.nvmlEventSetWait_v2, events, 0) == INVALID_ARGUMENT


@with_driver(Gpu(faults={"*Power*": Fault(hang=True)}), Gpu(), log_calls=True)
def test_a_hang_spares_other_gpus_and_can_be_lifted(driver):
    stuck = threading.Thread(target=nv.nvmlDeviceGetPowerUsage, args=[gpu(0)], daemon=True)
    stuck.start()
    while not driver.calls("*Power*"):
        time.sleep(0.01)
    assert nv.nvmlDeviceGetPowerUsage(gpu(1)) == 72_000
    stuck.join(0.05)
    assert stuck.is_alive()
    driver.gpus[0].faults.clear()
    driver.save()
    stuck.join()
    assert driver.calls("*Power*") == [Call("nvmlDeviceGetPowerUsage", index, os.getpid()) for index in (0, 1)]


@with_driver(Gpu(faults={"*": Fault(error=GPU_IS_LOST, delay_s=0.05)}), Gpu())
def test_a_lost_gpu_fails_alone(driver):
    started = time.monotonic()
    assert [error_of(gpu, index) for index in (0, 1)] == [GPU_IS_LOST, None]
    assert time.monotonic() - started >= 0.05


@with_driver(faults={"nvmlDeviceGetCount*": Fault(crash=True)}, returncode=-signal.SIGSEGV)
def test_a_crash_kills_the_caller(driver):
    nv.nvmlDeviceGetCount()


def gpustat(driver):
    result = run(driver, "-m", "gpustat", "--json")
    assert result.returncode == 0, result.stderr.decode()
    return json.loads(result.stdout)["gpus"]


@pytest.mark.parametrize("without", [[], ["*RunningProcesses_v3", "nvmlDeviceGetTemperatureV"]])
def test_gpustat_runs(tmp_path, without):
    busy = Gpu(util=97, processes=[Proc(os.getpid(), memory=2 * GIB)])
    first, second = gpustat(Driver(tmp_path, [busy, Gpu()], without=without))
    assert (first["utilization.gpu"], first["memory.used"], second["memory.total"]) == (97, 2048, 81559)
    assert [(p["pid"], p["gpu_memory_usage"]) for p in first["processes"]] == [(os.getpid(), 2048)]


def test_every_captured_card_loads(tmp_path):
    cards.capture("tesla-t4")
    gpus = [cards.load(path) for path in cards.captures()]
    for card in gpus:
        card.memory_reserved = card.memory_reserved or 0  # gpustat falls back to v1 only if the v2 symbol is missing
    seen = [(row["name"], row["temperature.gpu"], row["memory.used"]) for row in gpustat(Driver(tmp_path, gpus))]
    assert seen == [(card.name, card.temperature_c, card.memory_used // MIB) for card in gpus]


def test_a_capture_keeps_its_gaps_mig_devices_and_processes():
    a100 = cards.load(cards.capture("a100-sxm4-v12"))
    assert (a100.util, a100.fan, a100.gpm, a100.power_mw, a100.mig_mode) == (None, None, None, 67_030, True)
    assert [(mig.gpu_instance_id, mig.memory_total) for mig in a100.migs] == [(n, 19968 * MIB) for n in (3, 4, 5, 6)]
    assert [process.kind for process in cards.load(cards.capture("tesla-t4")).processes] == ["G", "C"]
