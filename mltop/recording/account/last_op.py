"""The op in which a job was last seen."""

from collections.abc import Sequence

from mltop.model.process import EXITED, Process
from mltop.model.profile import NO_FRAMES, Op, Profile
from mltop.recording.account.stack_times import CallStack


class LastOp:
    """Follows the op of the first rank to exit, which tells why the others did, unless that rank was restarted."""

    def __init__(self) -> None:
        self.op: Op | None = None
        self.seconds: float | None = None  # for which samples had shown it
        self.stuck = False
        self._process: Process | None = None

    def add(self, members: Sequence[Process], *, stuck: bool) -> None:
        exited, known = [each for each in members if each.state == EXITED], self._process
        if known and known.state == EXITED and all(each.rank != known.rank for each in members):
            return
        # One stack in all samples is no stall by itself: a healthy loop can spend nearly all its time in one wait.
        self.stuck = stuck or (self.stuck and bool(exited))
        process = next((each for each in (*exited, *members) if each.profile), None)
        if process is None or (profile := process.profile) is None:
            return
        if known and known.key != process.key:
            self.op = self.seconds = None
        self._process = process
        # An interpreter that shuts down has no frames, which says nothing of where the job was.
        if stuck or not (profile.current_op and profile.current_op.name == NO_FRAMES):
            self.op, self.seconds = profile.current_op, profile.unchanged_s
        elif (op := _last_op_in_own_code(profile)) and not (self.op and self.op.site == op.site):
            self.op, self.seconds = op, None


def _last_op_in_own_code(profile: Profile) -> Op | None:
    """Return the timeline's last op that has a line of the user's, so not a library's exit handler."""
    for span in reversed(profile.working_timeline):
        if site := CallStack(span.phase, span.op, tuple(profile.frames[each] for each in span.frames)).site:
            return Op(name=span.op, phase=span.phase, pct=100, site=site, source="run")
    return None
