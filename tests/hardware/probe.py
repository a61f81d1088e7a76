"""Asks NVML directly, without mltop's workarounds: `probe.py QUESTION UUID [ARGUMENT...]` prints the answer as JSON."""

import ctypes
import json
import os
import statistics
import subprocess
import sys
import time
from collections import Counter

import pynvml as nvml

ALL_LINKS = 0xFFFFFFFF
VALUE_TYPES = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")


def attempt(function, *arguments):
    """An error is an answer too."""
    try:
        return function(*arguments)
    except nvml.NVMLError as error:
        return f"error {error.value}: {error}"


def microseconds_ago(seconds):
    return round((time.time() - seconds) * 1e6)


def samples(gpu, seconds):
    return nvml.nvmlDeviceGetProcessUtilization(gpu, microseconds_ago(seconds))


def sm_activity(gpu, gap_s):
    older, newer = nvml.nvmlGpmSampleAlloc(), nvml.nvmlGpmSampleAlloc()
    nvml.nvmlGpmSampleGet(gpu, older)
    time.sleep(gap_s)
    nvml.nvmlGpmSampleGet(gpu, newer)
    request = nvml.c_nvmlGpmMetricsGet_t(version=1, numMetrics=1, sample1=older, sample2=newer)
    # A library newer than the binding expects a longer request.
    ctypes.resize(request, 65536)
    request.metrics[0].metricId = nvml.NVML_GPM_METRIC_SM_UTIL
    nvml.nvmlGpmMetricsGet(request)
    metric = request.metrics[0]
    return f"error {metric.nvmlReturn}" if metric.nvmlReturn else round(metric.value, 1)


def latency(gpu):
    def timed(call):
        times_ms = []
        for _ in range(20):
            began = time.perf_counter()
            call()
            times_ms.append(round((time.perf_counter() - began) * 1000, 3))
            time.sleep(0.01)
        return {"median_ms": statistics.median_high(times_ms), "longest_ms": max(times_ms)}

    sample = attempt(nvml.nvmlGpmSampleAlloc)
    calls = {
        "compute list": lambda: nvml.nvmlDeviceGetComputeRunningProcesses(gpu),
        "graphics list": lambda: nvml.nvmlDeviceGetGraphicsRunningProcesses(gpu),
        "process utilization": lambda: samples(gpu, 1.5),
        "GPM sample": lambda: nvml.nvmlGpmSampleGet(gpu, sample),
    }
    answers = {name: attempt(timed, call) for name, call in calls.items() if name != "GPM sample"}
    return answers | {"GPM sample": sample if isinstance(sample, str) else attempt(timed, calls["GPM sample"])}


def gpm(gpu, uid):
    gaps_s = (0.01, 0.05, 0.1, 0.11, 0.25)
    return {"uid": int(uid), "SM % by gap in s": {gap_s: attempt(sm_activity, gpu, gap_s) for gap_s in gaps_s}}


def namespace(gpu, settle_s, *job):
    with subprocess.Popen(job, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            time.sleep(float(settle_s))
            return {
                "job inside": child.pid,
                "listed": attempt(lambda: [each.pid for each in nvml.nvmlDeviceGetComputeRunningProcesses(gpu)]),
                "sampled": attempt(lambda: sorted({each.pid for each in samples(gpu, 1.5)})),
            }
        finally:
            child.kill()


def repeats(gpu):
    count = ctypes.c_uint(0)
    sizing = nvml._nvmlGetFunctionPointer("nvmlDeviceGetProcessUtilization")
    code = sizing(gpu, None, ctypes.byref(count), ctypes.c_ulonglong(microseconds_ago(0.5)))
    return {
        "sizing call": {"code": code, "count": count.value},
        "samples by PID in 10 s": attempt(lambda: Counter(each.pid for each in samples(gpu, 10))),
    }


def fields(gpu):
    def read(field_id, scope):
        (field,) = nvml.nvmlDeviceGetFieldValues(gpu, [(field_id, scope)])
        if field.nvmlReturn:
            return f"error {field.nvmlReturn}"
        member = VALUE_TYPES[field.valueType]
        return {"type": member, "value": getattr(field.value, member)}

    scopes = {197: 0, 198: 0, 138: ALL_LINKS, 139: ALL_LINKS, 202: ALL_LINKS, 204: ALL_LINKS}
    answers = {field_id: attempt(read, field_id, scope) for field_id, scope in scopes.items()}
    return {"architecture": attempt(nvml.nvmlDeviceGetArchitecture, gpu), **answers}


def lists(gpu):
    def read(version):
        # Twice the room that is declared, since early 535 drivers write longer entries.
        entries, count = (nvml.c_nvmlProcessInfo_v2_t * 2048)(), ctypes.c_uint(1024)
        function = nvml._nvmlGetFunctionPointer(f"nvmlDeviceGetComputeRunningProcesses_{version}")
        if code := function(gpu, ctypes.byref(count), entries):
            raise nvml.NVMLError(code)
        return sorted((each.pid, each.usedGpuMemory) for each in entries[: count.value])

    return {version: attempt(read, version) for version in ("v2", "v3")}


def identity(gpu):
    return {"name": nvml.nvmlDeviceGetName(gpu), "driver": nvml.nvmlSystemGetDriverVersion()}


def main(question, uuid, *arguments):
    if question == "gpm" and (uid := int(arguments[0])) != os.geteuid():
        os.setgroups([])
        os.setgid(uid)
        os.setuid(uid)
    questions = {each.__name__: each for each in (latency, gpm, namespace, repeats, fields, lists, identity)}

    def ask():
        nvml.nvmlInit()
        return questions[question](nvml.nvmlDeviceGetHandleByUUID(uuid), *arguments)

    print(json.dumps(attempt(ask)))


if __name__ == "__main__":
    main(*sys.argv[1:])
