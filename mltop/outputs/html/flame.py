"""A job's stacks as a tree, by phase, which `flame.js` draws."""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from mltop.model.profile import PHASES, StackFrame
from mltop.model.units import duration
from mltop.outputs.html.markup import Content, clip, tag
from mltop.outputs.html.parts import colour_of, for_script, known, note
from mltop.recording.account.stack_times import CallStack

_MOST_NODES, _OUTER, _INNER = 1500, 30, 50
_LEAST_SHARE = 1e-4
_LOADERS = "loader workers"
_Key = tuple[str, str, str]  # name, where it is, and `phase`, `own`, `library` or `op`


@dataclass
class _Node:
    colour: str
    seconds: float = 0
    share: float = 0
    shown: bool = False
    children: dict[_Key, "_Node"] = field(default_factory=dict)


def flame_graph(stacks: Mapping[CallStack, float], loader_stacks: Mapping[CallStack, float]) -> Content:
    """Return the graph of the seconds in each stack. The loader workers' work is a branch after the phases."""
    root = _Node("p-unknown")
    _add_stacks(root, stacks)
    loading = _add_stacks(root, loader_stacks, _LOADERS)
    if not root.seconds:
        return None
    _show_largest(root)
    rows = list(_rows(("all", "", "phase"), root, 0))
    beside = " Loader workers run beside the loop: their shares are of their own time." if loading else None
    return (
        note("Host time by phase and call stack, with your own code in full colour. Click a frame to zoom.", beside),
        tag("noscript", note("The flame graph needs JavaScript.")),
        tag("div", class_="flame", data_key="flame", data_frames=for_script(rows)),
    )


def _add_stacks(root: _Node, stacks: Mapping[CallStack, float], branch: str | None = None) -> bool:
    """Add the stacks as shares of their sum, and return whether any was added. A `branch` leaves out idle time."""
    timed = {stack: seconds for stack, seconds in stacks.items() if known(seconds)}
    total_s, added = sum(timed.values()), False
    for stack, seconds in timed.items():
        if not (branch and stack.phase == "idle"):
            nodes, colour, added = [root], colour_of(stack.phase), True
            for key in _path(branch or stack.phase, stack):
                children = nodes[-1].children
                nodes.append(children.get(key) or children.setdefault(key, _Node(colour)))
            for node in nodes:
                node.seconds, node.share = node.seconds + seconds, node.share + seconds / total_s
    return added


def _path(branch: str, stack: CallStack) -> list[_Key]:
    frames = stack.frames
    if len(frames) > _OUTER + _INNER + 1:
        keys = [*map(_key, frames[:_OUTER]), ("(more frames)", "", "library"), *map(_key, frames[-_INNER:])]
    else:
        keys = [*map(_key, frames)]
    named = bool(frames) and frames[-1].name == stack.op
    return [(branch, "", "phase"), *keys, *([] if named else [(stack.op, "", "op")])]


def _key(frame: StackFrame) -> _Key:
    """Return the frame's node in the tree. All lines of a library's function share one."""
    return (frame.name, frame.file, "library") if frame.library else (frame.name, f"{frame.file}:{frame.line}", "own")


def _show_largest(root: _Node) -> None:
    """Mark the nodes to show. None is larger than its parent, which comes first and so wins a tie."""
    nodes = [root]
    for node in nodes:
        nodes += (child for child in node.children.values() if child.share >= _LEAST_SHARE)
    for node in heapq.nlargest(_MOST_NODES, nodes, key=lambda each: each.share):
        node.shown = True


def _rows(key: _Key, node: _Node, depth: int) -> Iterator[list[object]]:
    """Yield the row of the node, and then those of its descendants."""
    name, where, kind = key
    where = clip(where if len(where) <= 80 else f"…{where[-79:]}")
    yield [
        depth,
        clip(name, 80),
        where,
        f"{kind} {node.colour}",
        round(node.share, 6),
        duration(node.seconds),
    ]
    for each in sorted((each for each, child in node.children.items() if child.shown), key=_order):
        yield from _rows(each, node.children[each], depth + 1)


def _order(key: _Key) -> tuple[int, _Key]:
    """Sort phases as in the bars, and frames by name, so that they keep their positions on the live page."""
    name, _, kind = key
    return [*PHASES].index(name) if kind == "phase" and name in PHASES else len(PHASES), key
