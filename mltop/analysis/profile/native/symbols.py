"""Reads symbols.toml, and tells what one native frame means."""

import functools
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import msgspec

from mltop.model.readings import Frame

# py-spy gives a native frame its source file and line if the library has debug information.
_NATIVE_SOURCE = re.compile(r"\.(?:c|cc|cpp|cxx|cu|cuh|h|hh|hpp|inc|tcc|rs|[sS])$|/include/c\+\+/")
_NEVER = "(?!)"


class Wait(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    symbol: str
    phase: str
    op: str | None = None


class _KernelOp(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    phase: str | None = None
    call: str = ""
    model: str | None = None


class Kernel(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    ops: tuple[_KernelOp, ...]
    symbol: str = _NEVER
    library: str = _NEVER

    def name_op(self, phase: str, call: str, model_calls: Collection[str]) -> str | None:
        for op in self.ops:
            in_model = op.model is None or any(re.search(op.model, each, re.I) for each in model_calls)
            if op.phase in (None, phase) and re.search(op.call, call, re.I) and in_model:
                return op.name
        return None


class Symbols(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    ops: tuple[str, ...]
    nodes: tuple[str, ...]
    autograd_thread: str
    autograd_queue: str
    overload_endings: str
    whole_op_names: str
    waits: tuple[Wait, ...]
    kernels: tuple[Kernel, ...]


class SymbolInfo(NamedTuple):
    op: str | None = None
    node: str | None = None
    wait: Wait | None = None
    kernel: Kernel | None = None
    device_thread: bool = False
    queue: bool = False


SYMBOLS = msgspec.toml.decode(Path(__file__).with_suffix(".toml").read_bytes(), type=Symbols)
_WHOLE_OPS = "|".join(SYMBOLS.whole_op_names.split())
_ENDINGS = "|".join(SYMBOLS.overload_endings.split())
_OVERLOAD = re.compile(rf"({_WHOLE_OPS}|\w+?)(?:_(?:{_ENDINGS}))?(?:_(?:[A-Z]\w*|out))?")


def is_native(frame: Frame) -> bool:
    if frame.line:
        return bool(_NATIVE_SOURCE.search(frame.file))
    return not frame.file.endswith((".py", ">"))  # Python is at line 0 on entering a function


@functools.lru_cache(maxsize=8192)
def interpret(frame: Frame) -> SymbolInfo:
    if not is_native(frame):
        return SymbolInfo()
    name, library = frame.name, frame.file.rpartition("/")[2]
    op = _first_group(SYMBOLS.ops, name)
    kernels = (each for each in SYMBOLS.kernels if re.match(each.symbol, name) or re.match(each.library, library))
    return SymbolInfo(
        op=op and without_overload(op),
        node=_first_group(SYMBOLS.nodes, name),
        wait=next((each for each in SYMBOLS.waits if re.match(each.symbol, name)), None),
        kernel=next(kernels, None),
        device_thread=bool(re.match(SYMBOLS.autograd_thread, name)),
        queue=bool(re.match(SYMBOLS.autograd_queue, name)),
    )


def without_overload(op: str) -> str:
    found = _OVERLOAD.fullmatch(op)
    return found[1] if found else op


def _first_group(patterns: tuple[str, ...], name: str) -> str | None:
    return next((found[1] for pattern in patterns if (found := re.match(pattern, name))), None)
