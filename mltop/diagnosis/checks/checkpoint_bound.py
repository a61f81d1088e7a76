"""The training loop spends its time on saving checkpoints."""

from collections.abc import Iterator

from mltop.diagnosis.candidate import Candidate
from mltop.diagnosis.context import LocalRanks
from mltop.diagnosis.kind import Kind, Need, Symptom
from mltop.diagnosis.signals.recurring_phase import loads_checkpoints, report_phase

_LEAST_PCT = 15
_ADVICE = (
    "Save less often, or in the background (torch.distributed.checkpoint.async_save, Orbax's AsyncCheckpointer). "
    "Writing to a local disk first also helps."
)


def check(group: LocalRanks) -> Iterator[Candidate]:
    if not loads_checkpoints(group):
        yield from report_phase(group, KIND, "checkpoint", _LEAST_PCT, "checkpoints", _ADVICE)


KIND = Kind(
    name="checkpoint_bound",
    order=100,
    when=f"{_LEAST_PCT}% of the time goes to checkpoints, within up to 10 minutes.",
    cure="Save less often, or in the background.",
    needs=(Need.JOB, Need.STACKS, Need.SOURCE_LINES, Need.GPU_USAGE),
    check_local_ranks=check,
    symptom=Symptom.WASTE,
    explains=(Symptom.WAITING, "host_bound"),
    info_is_doubt=True,
)
