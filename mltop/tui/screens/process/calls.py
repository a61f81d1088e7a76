"""A profile's stacks merged into a tree of calls, for the stack tree and the flame graph."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from mltop.model.profile import Profile, Stack
from mltop.model.units import short_site


class Call(NamedTuple):
    name: str
    site: str
    role: str


Path = tuple[Call, ...]


@dataclass
class Node:
    total_pct: float = 0
    phases: Counter[str] = field(default_factory=Counter)  # in hundredths of a percent
    children: dict[Call, "Node"] = field(default_factory=dict)

    def descend(self, path: Path) -> tuple[Path, "Node"]:
        """Return the longest prefix of the path that is in the tree, and its node."""
        node = self
        for depth, call in enumerate(path):
            if call not in node.children:
                return path[:depth], node
            node = node.children[call]
        return path, node


def merge_stacks(profile: Profile, *, folded: bool) -> Node:
    root = Node()
    for stack in profile.stacks:
        nodes = [root]
        for call in _calls(profile, stack, folded=folded):
            nodes.append(nodes[-1].children.get(call) or nodes[-1].children.setdefault(call, Node()))
        for node in nodes:
            node.total_pct += stack.pct
            node.phases[stack.phase] += round(100 * stack.pct)
    return root


def _calls(profile: Profile, stack: Stack, *, folded: bool) -> Iterator[Call]:
    """Yield each function with the line that called it, and then the op. Folding keeps only the user's functions."""
    site = ""
    for frame in (profile.frames[index] for index in stack.frames):
        if not (folded and frame.library):
            yield Call(frame.name, site or short_site(frame.file), "dim" if frame.library else "")
            site = short_site(f"{frame.file}:{frame.line}")
    # Among real frames, the op's name would pass for one more call.
    yield Call(stack.op if folded else f"({stack.phase}: {stack.op})", site, f"phase.{stack.phase}")
