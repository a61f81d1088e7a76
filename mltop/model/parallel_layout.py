"""A job's parallel layout, such as `4 data x 2 tensor`, from the groups of any one of its ranks."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from mltop.model.collective_words import P2P
from mltop.model.process import Process
from mltop.model.process_group import ProcessGroup
from mltop.model.rank_ranges import parse_ranks

# The words for each role in a mesh dimension's name, as in `mesh_dp_shard`, or in Megatron's `DATA_PARALLEL_GROUP`.
_ROLE_WORDS = {
    "pipeline": {"pp", "pipe", "pipeline"},
    "data": {"dp", "ddp", "fsdp", "data", "replicate", "shard"},
    "context": {"cp", "context"},
    "tensor": {"tp", "tensor"},
    "expert": {"ep", "expert"},
}
_ROLES = (*_ROLE_WORDS, "other")


class Layout(NamedTuple):
    sizes: dict[str, int]  # by role. Their product is the number of ranks.
    stage_stride: int | None = None  # how far apart the ranks of neighbouring stages are, if that is regular

    @property
    def text(self) -> str:
        return " x ".join(f"{size} {role}" for role, size in self.sizes.items())

    def stage(self, rank: int) -> int | None:
        """Return a rank's pipeline stage, which is 0 without a pipeline. The ranks of a stage do the same work."""
        if "pipeline" not in self.sizes:
            return 0
        return rank // self.stage_stride % self.sizes["pipeline"] if self.stage_stride else None


def group_role(group: ProcessGroup) -> str:
    """Return what a group is for, by its description or else by what it carries: `other` if neither tells."""
    words = set(re.split("[^a-z]+", (group.description or "").lower()))
    if named := [role for role, known in _ROLE_WORDS.items() if words & known]:
        return named[0] if len(named) == 1 else "other"
    if any(each.carries in ("gradients", "parameters") for each in group.collectives):
        return "data"
    if any(each.issuer == "tensor parallelism" for each in group.collectives):
        return "tensor"
    return "pipeline" if any(each.name in P2P for each in group.collectives) else "other"


def job_layout(processes: Sequence[Process]) -> Layout | None:
    """Return the layout as the rank with the most groups sees it, or None if no group's role is known."""
    process = max(processes, key=lambda each: len(each.groups or ()), default=None)
    if process is None or not process.groups or process.rank is None:
        return None
    count = process.world_size or max(each.size or 0 for each in process.groups)
    groups = [(group_role(each), _members(each, processes, count), each) for each in process.groups]
    groups.sort(key=lambda each: (len(each[1]) == count, _ROLES.index(each[0]), len(each[1])))
    sizes: dict[str, int] = {}
    taken, alike, stride = {process.rank}, set[int](), None
    for role, members, group in groups:
        rest = count // math.prod(sizes.values())
        if role == "other" or rest < 2 or len(members) < 2:
            continue
        if len(members) == count:  # it stands for whatever the smaller groups leave
            size, peers = rest, [each.peer for each in group.collectives if each.peer is not None]
            apart = min((abs(peer - process.rank) for peer in peers), default=None) if sizes else 1
        else:
            # Two dimensions share only this rank. Any other group spans several, or repeats one.
            if rest % len(members) or taken.intersection(members) != {process.rank}:
                continue
            taken.update(members)
            alike.update(members if role != "pipeline" else ())
            size, apart = len(members), members[1] - members[0]
            if members[-1] - members[0] != apart * (size - 1):
                apart = None
        sizes[role] = sizes.get(role, 1) * size
        if role == "pipeline":
            stride = apart if apart and sizes[role] == size and count % (apart * size) == 0 else None
    if not sizes:
        return None
    sizes["other"] = count // math.prod(sizes.values())
    layout = Layout({role: sizes[role] for role in _ROLES if sizes.get(role, 1) > 1}, stride)
    # Ranks that send to each other need not be stages of a regular pipeline.
    return layout if len(set(map(layout.stage, alike))) < 2 else layout._replace(stage_stride=None)


def _members(group: ProcessGroup, processes: Sequence[Process], count: int) -> Sequence[int]:
    """Return its ranks. Gloo records none, so there they are those that list the group, if all ranks are in sight."""
    if group.rank_ranges:
        return parse_ranks(group.rank_ranges)
    ids = {each.rank: {its.id for its in each.groups} for each in processes if each.groups and each.rank is not None}
    return sorted(rank for rank in ids if group.id in ids[rank]) if len(ids) == count else ()
