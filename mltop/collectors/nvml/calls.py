"""The one way into NVML, with the workarounds for its bindings and its versions.

`call` uses pynvml's function of that name. `call_symbol` takes the C function from pynvml, for those that it does
not wrap in every release or wraps badly.
"""

import ctypes
import enum
import threading
import types
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, TypeVar

import pynvml

from mltop.collectors.nvml.protocol import CALL_FRAME

T = TypeVar("T")
Handle: TypeAlias = Any

_FIRST_USE_WAIT_S = 0.25
_SIZING_ATTEMPTS = 4
_VALUE_MEMBERS = dict(enumerate(("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")))


class Code(enum.IntEnum):
    AVOIDED = -1  # ours: the call crashed an earlier child
    NOT_SUPPORTED = 3
    NO_PERMISSION = 4
    NOT_FOUND = 6
    INSUFFICIENT_SIZE = 7
    DRIVER_NOT_LOADED = 9
    TIMEOUT = 10
    LIBRARY_NOT_FOUND = 12
    FUNCTION_NOT_FOUND = 13
    GPU_IS_LOST = 15
    RESET_REQUIRED = 16
    LIB_RM_VERSION_MISMATCH = 18
    ARGUMENT_VERSION_MISMATCH = 25
    DEPRECATED = 26
    UNKNOWN = 999


_MEANINGS = {code.value: code.name for code in Code}
_LOST = Code.GPU_IS_LOST, Code.RESET_REQUIRED
_ABSENT = Code.NOT_SUPPORTED, Code.FUNCTION_NOT_FOUND, Code.ARGUMENT_VERSION_MISMATCH, Code.DEPRECATED


class CallError(Exception):
    def __init__(self, name: str, code: int) -> None:
        super().__init__(f"{_MEANINGS.get(code) or f'error {code}'} from {name}")
        self.name, self.code = name, code
        self.lost, self.absent = code in _LOST, code in _ABSENT


class _CrashTracer:
    """Runs an NVML call in a frame named after it, so that a crash dump tells which call it was."""

    def __init__(self, name: str) -> None:
        self._frame = types.FunctionType(_enter.__code__.replace(co_name=CALL_FRAME + name), {})
        self._claimed = threading.Lock()
        self._survived = threading.Event()

    def enter(self, function: Callable[..., Any], args: tuple[object, ...]) -> Any:
        if self._survived.is_set():
            return self._frame(function, args)
        # One thread goes first, since a second crash would cut short the dump of the first.
        if not self._claimed.acquire(blocking=False):
            self._survived.wait(_FIRST_USE_WAIT_S)
        try:
            return self._frame(function, args)
        finally:
            self._survived.set()


def _enter(function: Callable[..., Any], args: tuple[object, ...]) -> Any:
    return function(*args)


_tracers: dict[str, _CrashTracer] = {}
_avoided: frozenset[str] = frozenset()


def avoid(names: frozenset[str]) -> None:
    global _avoided
    _avoided = names


def _guarded(name: str, function: Callable[..., Any], *args: object) -> Any:
    if name in _avoided:
        raise CallError(name, Code.AVOIDED)
    tracer = _tracers.get(name) or _tracers.setdefault(name, _CrashTracer(name))
    try:
        return tracer.enter(function, args)
    except pynvml.NVMLError as error:
        raise CallError(name, error.value) from None


def call(name: str, *args: object) -> Any:
    function = getattr(pynvml, name, None)
    if function is None:
        raise CallError(name, Code.FUNCTION_NOT_FOUND)
    return _guarded(name, function, *args)


def call_symbol(symbol: str, *args: object, known_as: str | None = None) -> None:
    if code := _guarded(known_as or symbol, lambda: pynvml._nvmlGetFunctionPointer(symbol)(*args)):
        raise CallError(symbol, code)


def first_supported(*alternatives: Callable[[], T]) -> T:
    for alternative in alternatives[:-1]:
        try:
            return alternative()
        except CallError as error:
            if not error.absent:
                raise
    return alternatives[-1]()


def call_any(names: tuple[str, ...], *args: object) -> Any:
    return first_supported(*(partial(call, name, *args) for name in names))


def call_any_symbol(symbols: tuple[str, ...], *args: object, known_as: str | None = None) -> None:
    first_supported(*(partial(call_symbol, symbol, *args, known_as=known_as) for symbol in symbols))


def start() -> int:
    """Initialize NVML, and return the number of GPUs."""
    first_supported(lambda: call("nvmlInit"), lambda: call_any_symbol(("nvmlInit_v2", "nvmlInit")))
    count = ctypes.c_uint()
    call_any_symbol(("nvmlDeviceGetCount_v2", "nvmlDeviceGetCount"), ctypes.byref(count))
    return count.value


def handle_of(index: int) -> Handle:
    handle = pynvml.c_nvmlDevice_t()
    symbols = ("nvmlDeviceGetHandleByIndex_v2", "nvmlDeviceGetHandleByIndex")
    # Named for its GPU, because avoiding this call after a crash would otherwise cost them all.
    call_any_symbol(symbols, ctypes.c_uint(index), ctypes.byref(handle), known_as=f"{symbols[1]}({index})")
    return handle


def text(symbol: str, *args: object) -> str | None:
    """Return a string from NVML. pynvml's getters raise on bytes that are not UTF-8, as from some WSL2 drivers."""
    buffer = ctypes.create_string_buffer(96)
    call_symbol(symbol, *args, buffer, ctypes.c_uint(len(buffer)))
    return buffer.value.decode(errors="replace").strip() or None


def array(entry: Any, fill: Callable[[Any, Any], None]) -> list[Any]:
    """Return the list that `fill(entries, count)` writes. pynvml gives up when a list grows between two calls."""
    entries = None
    count = ctypes.c_uint(0)
    for _ in range(_SIZING_ATTEMPTS):
        try:
            fill(entries, ctypes.byref(count))
        except CallError as error:
            if error.code != Code.INSUFFICIENT_SIZE:
                raise
        else:
            if entries is not None:
                return list(entries[: count.value])
            if not count.value:
                return []
        count.value = 2 * max(count.value, len(entries or ())) + 8
        entries = (entry * count.value)()
    raise CallError("a list that keeps growing", Code.INSUFFICIENT_SIZE)


def field_values(handle: Handle, fields: list[tuple[int, int]]) -> list[tuple[float, int]]:
    """Return the value and the time in microseconds of each (id, scope). If one fails, all do."""
    values = []
    for field in call("nvmlDeviceGetFieldValues", handle, fields):
        if field.nvmlReturn:
            raise CallError("nvmlDeviceGetFieldValues", field.nvmlReturn)
        values.append((getattr(field.value, _VALUE_MEMBERS[field.valueType]), field.timestamp))
    return values
