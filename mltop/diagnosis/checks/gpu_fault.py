"""A GPU that is lost, does not answer, or reports errors."""

from collections.abc import Iterator

from mltop.diagnosis.candidate import Candidate, figure
from mltop.diagnosis.context import HostContext
from mltop.diagnosis.kind import Kind, Need, Symptom
from mltop.diagnosis.signals.gpu_troubles import GpuTrouble, report_gpu
from mltop.model.finding import SEVERITIES
from mltop.model.gpu import Gpu
from mltop.model.units import plural

_RECENT_XID_S = 300
_UNANSWERED_S = 5  # a driver that is busy, as while a job starts, can take seconds


def check(host: HostContext) -> Iterator[Candidate]:
    for gpu in host.snapshot.gpus:
        if worst := max(_find_faults(host, gpu), key=lambda each: SEVERITIES.index(each.severity), default=None):
            yield report_gpu(host, KIND, gpu, worst)


def _find_faults(host: HostContext, gpu: Gpu) -> Iterator[GpuTrouble]:
    if gpu.state == "lost":
        yield GpuTrouble("critical", "is lost", gpu.detail or "The node needs a reboot.")
    elif gpu.state == "stalled" and gpu.age_s and gpu.age_s >= _UNANSWERED_S:
        waited = tuple(figure("no answer for", gpu.age_s, "s"))
        yield GpuTrouble("warning", "does not answer", gpu.detail or "Look for an Xid in dmesg.", waited, gpu.age_s)
    for xid in reversed(gpu.xids or ()):
        age_s = max((host.snapshot.time - xid.time).total_seconds(), 0)
        if xid.severity == "critical" or (xid.severity == "warning" and age_s < _RECENT_XID_S):
            count = tuple(figure(f"Xid {xid.code} events", xid.count, "count"))
            yield GpuTrouble(xid.severity, f"reported Xid {xid.code}", xid.meaning, count, age_s)
    if errors := gpu.ecc_uncorrected_errors:
        counted = tuple(figure("uncorrected ECC errors", errors, "count"))
        reset = f"Stop the jobs on it, then have an admin reset it: nvidia-smi -r -i {gpu.index}"
        if new := errors - host.history.first_ecc_counts[gpu.key]:
            advice = f"Results since then may be corrupt. {reset}"
            yield GpuTrouble("critical", f"has {plural(new, 'new uncorrected ECC error')}", advice, counted)
        else:
            what = f"had {plural(errors, 'uncorrected ECC error')} before mltop started, and none since"
            yield GpuTrouble("warning" if gpu.remap_pending else "info", what, reset, counted)
    if gpu.remap_failed:
        yield GpuTrouble("warning", "has a faulty memory row that could not be replaced", "The GPU needs service.")


KIND = Kind(
    name="gpu_fault",
    order=10,
    when=f"A GPU is lost, has not answered for {_UNANSWERED_S} s, reports a serious Xid or new uncorrected ECC errors, "
    "or failed to remap a row.",
    cure="Have it reset or serviced.",
    needs=(Need.GPU_DRIVER, Need.EVERY_HOST),
    check_host=check,
    explains=(Symptom.WAITING, "rank_lost", "stalled"),
    debounced=False,
    essential=True,
    evidence_on="gpu",
)
