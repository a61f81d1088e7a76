"""Counts the FLOPs and bytes of one call from its recorded arguments. A multiply-add counts as two."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import msgspec

from mltop.model.spans import Inputs

_TYPES = {
    "float": ("float32", 4),
    "double": ("float64", 8),
    "c10::Half": ("float16", 2),
    "c10::BFloat16": ("bfloat16", 2),
    "signed char": ("int8", 1),
}
_MAX_FLOPS, _MAX_INPUTS_BYTES = 2**63, 4096

Shape = Sequence[int]


class Work(NamedTuple):
    kind: str
    shapes: str
    dtype: str
    flops: int
    moved_bytes: int


class _Arguments(NamedTuple):
    shapes: Any
    types: Any
    values: Any
    strides: Any


def is_countable(op: str) -> bool:
    return op in _COUNTERS


def count_work(op: str, inputs: Inputs) -> Work | None:
    """Return the call's FLOPs and bytes, or None if the trace lacks the shapes, as for nested and sparse tensors."""
    return _count(op, inputs) if sum(map(len, inputs)) < _MAX_INPUTS_BYTES else None


@lru_cache(maxsize=4096)
def _count(op: str, inputs: Inputs) -> Work | None:
    try:
        work = _COUNTERS[op](_Arguments(*(msgspec.json.decode(each or b"[]") for each in inputs)))
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError, msgspec.DecodeError):
        return None
    return work if 0 < work.flops < _MAX_FLOPS else None


def _matmul(inputs: _Arguments, *, first: int) -> Work:
    """Count a matmul. `first` is the index of the left factor, and any argument before it is added to the result."""
    *added, left, right = _shapes(inputs, 0, first + 2)
    (*batch, rows, inner), (*_, also_inner, columns) = left, right
    # A sparse tensor has the shape of a dense one, and no strides.
    if inner != also_inner or [] in inputs.strides[first : first + 2]:
        raise ValueError
    result = prod(batch) * rows * columns
    elements = sum(map(prod, (*added, left, right))) + result
    return _work("matmul", f"{_show(left)} @ {_show(right)}", inputs.types[first], 2 * result * inner, elements)


def _convolution(inputs: _Arguments) -> Work:
    (image, weight), sides = _shapes(inputs, 0, 2), len(inputs.shapes[1]) - 2
    strides, paddings, dilations, _, extras, groups = (_integers(each, sides) for each in inputs.values[3:9])
    transposed = inputs.values[6] == "True"
    result = image[0] * (weight[1] * groups[0] if transposed else weight[0])
    for side, size in enumerate(image[2:]):
        reach = dilations[side] * (weight[2 + side] - 1) + 1 - 2 * paddings[side]
        result *= (
            (size - 1) * strides[side] + reach + extras[side] if transposed else (size - reach) // strides[side] + 1
        )
    flops = 2 * (prod(image) if transposed else result) * prod(weight[1:])
    elements = prod(image) + prod(weight) + result
    return _work("convolution", f"{_show(image)} * {_show(weight)}", inputs.types[0], flops, elements)


def _convolution_backward(inputs: _Arguments) -> Work:
    """Count a convolution's backward pass. Each gradient, of image or weight, costs as much as the forward pass."""
    gradient, image, weight = _shapes(inputs, 0, 3)
    wanted = re.findall("True|False", inputs.values[10])[:2].count("True")
    flops = 2 * wanted * prod(image if inputs.values[7] == "True" else gradient) * prod(weight[1:])
    elements = prod(gradient) + wanted * (prod(image) + prod(weight))
    return _work("convolution", f"{_show(image)} * {_show(weight)}", inputs.types[1], flops, elements)


def _attention(inputs: _Arguments, *, backward: bool, heads_first: bool) -> Work:
    """Count attention as FlopCounterMode does: a causal mask saves nothing, and backward recomputes the scores."""
    query, key, value = _shapes(inputs, backward, 3)
    _, _, _, depth = query
    queries, keys, value_depth = prod(query[:3]), key[2 if heads_first else 1], value[3]
    flops = 2 * queries * keys * (3 * depth + 2 * value_depth if backward else depth + value_depth)
    elements = (1 + backward) * (prod(query) + prod(key) + prod(value) + queries * value_depth)
    return _work("attention", f"q {_show(query)} k {_show(key)}", inputs.types[backward], flops, elements)


def _work(kind: str, shapes: str, type_name: str, flops: int, elements: int) -> Work:
    dtype, size = ("float8", 1) if type_name.startswith("c10::Float8") else _TYPES[type_name]
    return Work(kind, shapes, dtype, flops, elements * size)


def _shapes(inputs: _Arguments, first: int, number: int) -> Sequence[Shape]:
    shapes: Sequence[Shape] = inputs.shapes[first : first + number]
    if not all(len(shape) <= 5 and all(type(n) is int and 0 <= n < 2**40 for n in shape) for shape in shapes):
        raise ValueError
    return shapes


def _integers(text: str, sides: int) -> list[int]:
    """Parse a list of integers. A single one stands for all sides."""
    numbers = [int(each) for each in re.findall(r"-?\d{1,12}", text)]
    return numbers * sides if len(numbers) == 1 else numbers


def _show(shape: Shape) -> str:
    return "×".join(map(str, shape))


_PRODUCTS = ("mm", "bmm", "_scaled_mm", "_scaled_mm_v2", "_int_mm")
_SUMS_OF_PRODUCTS = ("addmm", "addmm_", "_addmm_activation", "baddbmm", "baddbmm_")
_FUSED_ATTENTION = (
    "flash_attention",
    "flash_attention_for_cpu",
    "efficient_attention",
    "cudnn_attention",
    "fused_attention_overrideable",
)
_COUNTERS: dict[str, Callable[[_Arguments], Work]] = {
    **{f"aten::{name}": partial(_matmul, first=0) for name in _PRODUCTS},
    **{f"aten::{name}": partial(_matmul, first=1) for name in _SUMS_OF_PRODUCTS},
    "aten::convolution": _convolution,
    "aten::_convolution": _convolution,  # what a traced TorchScript module calls
    "aten::convolution_backward": _convolution_backward,
    **{
        f"aten::_scaled_dot_product_{name}{ending}": partial(_attention, backward=bool(ending), heads_first=True)
        for name in _FUSED_ATTENTION
        for ending in ("", "_backward")
    },
    "flash_attn::_flash_attn_forward": partial(_attention, backward=False, heads_first=False),
    "flash_attn::_flash_attn_backward": partial(_attention, backward=True, heads_first=False),
}
