"""The training loop spends its time on logging."""

from mltop.diagnosis.kind import Kind, Need, Symptom
from mltop.diagnosis.signals.recurring_phase import report_phase

_LEAST_PCT = 20
_ADVICE = "Log every few dozen steps, not in each, and keep histograms, images and flushes for rare occasions."

KIND: Kind = Kind(
    name="logging_bound",
    order=130,
    when=f"{_LEAST_PCT}% of the time goes to logging.",
    cure="Log every few dozen steps.",
    needs=(Need.JOB, Need.STACKS, Need.SOURCE_LINES, Need.GPU_USAGE),
    check_local_ranks=lambda group: report_phase(group, KIND, "logging", _LEAST_PCT, "logging", _ADVICE),
    symptom=Symptom.SLOW_HOST,
    explains=(Symptom.WAITING, "host_bound"),
    info_is_doubt=True,
)
