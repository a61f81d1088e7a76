"""The loss or the gradient norm is NaN or infinite, and not only in a step that a gradient scaler skips."""

from collections.abc import Iterator

from mltop.diagnosis.candidate import Result, Skipped, figure
from mltop.diagnosis.context import LocalRanks
from mltop.diagnosis.job import JobContext, Rank
from mltop.diagnosis.kind import Kind, Need
from mltop.diagnosis.losses import NotFinite
from mltop.diagnosis.settings import Settings
from mltop.model.units import duration

_LEAST_STEPS, _LEAST_S = 2, 3
# A scaler halves its scale with each step that it skips, and some start at 2**32.
_SCALER_STEPS = 32
_UNKNOWN_RENEWAL_STEPS = 1000


def check(job: JobContext) -> Iterator[Result]:
    found = {each: state for each in job.ranks if (state := each.facts.not_finite)}
    severities = {each: severity for each, state in found.items() if (severity := _judge(state, each))}
    if not severities:
        for rank in list(found)[:1]:
            reason = f"{job.name([rank])}: a NaN or infinite {_what(found[rank])} may be of a step that was skipped."
            yield Skipped((KIND.name,), reason, job.group.key, rank.host)
        return
    causes = sorted(severities, key=lambda each: (severities[each] != "critical", -found[each].lasted_s))
    first, state = causes[0], found[causes[0]]
    if state.since_step is None:
        since = f"for {'' if state.began_in_sight else 'at least '}{duration(state.lasted_s)}"
    elif state.began_in_sight:
        since = f"since about step {state.since_step:,}"
    else:
        since = f"since step {state.since_step:,} or earlier"
    summary = f"{job.subject(causes, 'has', 'have')} had a NaN or infinite {_what(state)} {since}."
    evidence = [*figure("seen for", state.lasted_s, "s"), *figure("steps in that time", state.steps or None, "count")]
    yield job.candidate(KIND, severities[first], summary, _advice(state, first), evidence, causes, None, state.lasted_s)


def _what(state: NotFinite) -> str:
    return "loss and gradient norm" if state.loss and state.norm else "loss" if state.loss else "gradient norm"


def _judge(state: NotFinite, rank: Rank) -> str | None:
    """Return the severity, or None while it may be one odd step. A logged value stands until the next is logged."""
    settings = Settings(rank.process)
    scales = _may_scale(settings)
    renewal_steps = max(settings.count("logging_steps") or 0, state.renewal_steps or 0)
    skipped_steps = _SCALER_STEPS if scales and not state.loss else _LEAST_STEPS
    if state.steps >= (renewal_steps or _UNKNOWN_RENEWAL_STEPS) + skipped_steps:
        return "critical"
    if state.loss and not renewal_steps and state.steps > _SCALER_STEPS:
        return "warning"  # nothing suggests that it is one old value
    if scales and (not state.loss or (state.began_in_sight and state.since_step is not None)):
        return None
    # With long steps or without a counter, a short look sees no further step.
    no_other_sign = state.lasted_s >= _LEAST_S and (state.since_step is None or not state.began_in_sight)
    return "warning" if state.steps >= _LEAST_STEPS or no_other_sign else None


def _may_scale(settings: Settings) -> bool:
    """DeepSpeed and Megatron scale fp16 by themselves, without PyTorch's scaler."""
    if settings.is_on("gradient_scaler") or settings.has_precision("fp16", "fp8"):
        return True
    return not (settings.is_off("gradient_scaler") or settings.has_precision("bf16", "fp32", "fp64"))


def _advice(state: NotFinite, rank: Rank) -> str:
    settings, progress = Settings(rank.process), rank.process.progress
    checkpoint = "from before that" if state.good_step is None else f"of step {state.good_step:,} or earlier"
    rate = f" than {progress.learning_rate:.2g}" if progress and progress.learning_rate else ""
    advice = (
        f"If it stays so, the job learns nothing: restart it from a checkpoint {checkpoint}. Look for a bad batch or a "
        f"division by zero, or try a lower learning rate{rate}."
    )
    return advice + " It runs in fp16, which overflows at 65,504: try bf16." * settings.has_precision("fp16")


def _list_doubts(group: LocalRanks) -> Iterator[Skipped]:
    trains = any(group.traits(each).trains for each in group.processes)
    if trains and not any(group.run(each).losses.is_known for each in group.processes):
        yield group.skipped([KIND.name], group.processes[0].progress_detail or "no loss was found as a number.")


KIND = Kind(
    name="loss_not_finite",
    order=45,
    when="The loss or the gradient norm stays NaN or infinite. It is `critical` once the job has logged another such "
    f"value. Where a gradient scaler may be at work, the norm alone counts only {_SCALER_STEPS} steps after that.",
    cure="Restart from an earlier checkpoint, with a lower learning rate, without the bad batch, or in bf16.",
    needs=(Need.JOB,),
    check_local_ranks=_list_doubts,
    check_job=check,
    debounced=False,
)
