"""The names of processes, ops and kernels, at a length that people can read."""

import re
from collections.abc import Iterable
from os.path import commonprefix

from mltop.model.capture import Capture, CapturedProcess
from mltop.model.text import printable
from mltop.views.lines import Line, fit, head, tail, width_of

_NOISE = re.compile(
    r"^void |\b(?:at::native::|at::cuda::detail::|at::detail::|at::|c10::|std::|binary_internal::)"
    r"|\(anonymous namespace\)::|::\{lambda\([^()]*\)#\d+\}|::operator\(\)\(\) const"
    r"|\((?:at::)?TensorIterator[^()]*\)"
)
_NAMESPACES, _LAST_WORD = re.compile(r"\b\w+::"), re.compile(r"[^\W_]{0,8}$")
_ENGINE = "autograd::engine::evaluate_function: "


def process_name(process: CapturedProcess, *, with_host: bool) -> str:
    if process.pid is None and process.trace:
        return process.trace
    words = [process.host if with_host or process.pid is None else None, process.pid and f"PID {process.pid}"]
    return " ".join(map(str, filter(None, words))) + ("" if process.rank is None else f" (rank {process.rank})")


def spans_hosts(capture: Capture) -> bool:
    return len({each.host for each in capture.processes if each.host}) > 1


def short_kernel(name: str) -> str:
    """Return the name without its parameters and PyTorch's namespaces. A copy keeps its `(Pinned -> Device)`."""
    name, depth = _NOISE.sub("", name), 0
    for position in range(len(name) - 1, 0, -1) if name.endswith(")") else ():
        depth += (name[position] == ")") - (name[position] == "(")
        if not depth:
            return name if name[position - 1] == " " else name[:position]
    return name


def kernel_within(name: str, neighbours: Iterable[str], width: int, role: str = "") -> Line:
    """Return the kernel's name for that width, skipping to where it differs from a neighbour that starts the same."""
    if width_of([(short := short_kernel(name), role)]) <= width:
        return [(short, role)]
    short, *others = (_NAMESPACES.sub("", short_kernel(each)) for each in (name, *neighbours))
    shared = (commonprefix([short, each]) for each in others if each != short)  # noqa: RUF071 (no paths)
    alike = max(shared, key=len, default="")
    if len(alike) + 3 < width or len(short) <= width:
        return [(short, role)]
    differs = min(len(_LAST_WORD.sub("", alike)), len(short) - width // 2)
    return [(short[: width // 2 - 1], role), ("…", "dim"), (short[differs:], role)]


def short_op(name: str) -> str:
    return name.rpartition("::")[2].removeprefix("_scaled_dot_product_").removeprefix("_").replace("_for_cpu", "")


def op_within(name: str, width: int, role: str = "") -> Line:
    """Return the op's name within that width. Common prefixes such as `aten::` are the first to be dropped."""
    brief = name.replace(_ENGINE, "autograd: ").removeprefix("aten::")
    for each in (name, brief):
        if width_of([(each, role)]) <= width:
            return [(each, role)]
    return without_middle(brief.replace("_scaled_dot_product_", ""), width, role)


def without_middle(text: str, width: int, role: str = "") -> Line:
    """Return the text with its middle cut out, for names whose ends tell them apart, such as `_backward`."""
    line: Line = [(printable(text), role)]
    if (length := width_of(line)) <= width or width < 3:
        return line if length <= width else fit(line, width)
    start = (width - 1) // 2
    return [*head(line, start), ("…", "dim"), *tail(line, length - (width - 1 - start))]
