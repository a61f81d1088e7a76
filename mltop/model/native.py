from typing import Annotated

from mltop.model.profile import Profile
from mltop.model.record import Record, doc

NATIVE_WARNING = (
    "A native capture freezes the job for about a second, then for a moment at each sample, and its peers wait for it."
)
NATIVE_DEFAULT_S = 20
NATIVE_LONGEST_S = 120


class NativeCapture(Record, frozen=True, kw_only=True):
    """One capture of native stacks, which pauses the process and is taken only on request."""

    state: Annotated[str, doc("`running`, `ok`, `denied`, `unavailable` or `failed`.")]
    detail: Annotated[str | None, doc("Cause and remedy where it did not work, or why it ended early.")] = None
    remaining_s: Annotated[float | None, doc("Time to go, while it is running.")] = None
    paused_s: Annotated[float | None, doc("Roughly how long it held the process still, in all.")] = None
    profile: Annotated[Profile | None, doc("Its result. In backward, an op's `module` is its autograd node.")] = None
