"""What a job's own memory says of how far it is, and of how it is set up."""

from typing import Annotated

from mltop.model.record import Record, doc

Setting = bool | int | float | str

# The settings that are kept, under one name in every framework.
SETTINGS = {
    "batch_size": "Samples in one forward pass of this process",
    "gradient_accumulation": "Forward and backward passes in one optimizer step",
    "num_workers": "Loader worker processes",
    "prefetch_factor": "Batches that each worker loads ahead",
    "persistent_workers": "The workers outlive an epoch",
    "pin_memory": "Batches are put in pinned memory",
    "precision": "The number format of the forward pass",
    "gradient_scaler": "A gradient scaler skips steps whose gradients overflow",
    "gradient_checkpointing": "Activations are recomputed in backward",
    "save_steps": "Steps between checkpoints",
    "eval_steps": "Steps between evaluations",
    "logging_steps": "Steps between log lines",
}
# The only text that may leave a job's memory.
SETTING_WORDS = {"precision": ("fp64", "fp32", "fp16", "bf16", "fp8")}


class Progress(Record, frozen=True, kw_only=True):
    """How far a job is, as read from its own variables. The time of a step is the profile's `step_s`."""

    step: Annotated[int | None, doc("Steps completed, in the profile's `step_unit`.")] = None
    total_steps: Annotated[int | None, doc("The value of `step` at which it will end.")] = None
    epoch: Annotated[float | None, doc("The epoch, as the job itself numbers it.")] = None
    eta_s: Annotated[float | None, doc("Time left at the recent pace, with evaluations and checkpoints.")] = None
    samples_per_s: Annotated[float | None, doc("Samples that this process trains on in a second.")] = None
    unchanged_s: Annotated[float | None, doc("For how long `step` has been seen to stand still.")] = None
    in_loop: Annotated[
        bool | None, doc("It is in its loop of steps. False between two passes, and null once no loop runs.")
    ] = None
    timed_steps: Annotated[int | None, doc("The steps that mltop has timed so far. It never restarts.")] = None
    timed_s: Annotated[float | None, doc("Their time. Steps that a pause made longer are in neither.")] = None
    loss: Annotated[float | None, doc("The latest that the job holds as a number. Null if it is not finite.")] = None
    loss_finite: Annotated[bool | None, doc("False if that loss is NaN or infinite.")] = None
    gradient_norm: Annotated[float | None, doc("The latest gradient norm, likewise.")] = None
    gradient_norm_finite: Annotated[bool | None, doc("False if that norm is NaN or infinite.")] = None
    learning_rate: Annotated[float | None, doc("The optimizer's current learning rate.")] = None
    source: Annotated[str, doc("What holds the counter: a framework's name, `tqdm`, or `loop` for the user's own.")]
