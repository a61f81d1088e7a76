"""Xid events as they arrive. The driver delivers none from before registration."""

import contextlib
import ctypes
from collections import deque

import pynvml

from mltop.collectors.nvml.calls import CallError, Code, Handle, call, call_any_symbol

_XID_EVENT = 8
_MAX_PER_READ = 256

# An event names its GPU by handle, and handles are equal only by address.
_inboxes: dict[int | None, deque[int]] = {}


class XidEvents:
    """One GPU's Xid events. It has its own event set, so that a hung or lost GPU does not silence the others."""

    def __init__(self) -> None:
        self._set: Handle | None = None
        self._registered: Handle | None = None
        self._inbox: deque[int] = deque(maxlen=_MAX_PER_READ)

    def register(self, handle: Handle) -> None:
        """Register for events, again for every new handle: a reset may have cleared the registration."""
        if handle is self._registered:
            return
        try:
            if self._set is None:
                self._set = call("nvmlEventSetCreate")
            call("nvmlDeviceRegisterEvents", handle, _XID_EVENT, self._set)
        except CallError:
            if self._registered is None:
                self._free()
        else:
            self._registered = handle
            _inboxes[_address(handle)] = self._inbox

    def take(self) -> tuple[int, ...] | None:
        """Return the Xid codes since the last call, or None if they cannot be known."""
        for _ in range(_MAX_PER_READ if self._set is not None else 0):
            event = pynvml.c_nvmlEventData_t()
            try:
                call_any_symbol(("nvmlEventSetWait_v2", "nvmlEventSetWait"), self._set, ctypes.byref(event), 0)
            except CallError as error:
                # The set is kept through a loss, since the Xid that explains it may still be on its way.
                if error.code != Code.TIMEOUT and not error.lost:
                    self._free()
                break
            if event.eventType == _XID_EVENT:
                _inboxes.get(_address(event.device), self._inbox).append(event.eventData)
        codes = tuple(self._inbox.popleft() for _ in range(len(self._inbox)))
        return codes if codes or self._set is not None else None

    def _free(self) -> None:
        event_set, self._set, self._registered = self._set, None, None
        if event_set is not None:
            with contextlib.suppress(CallError):
                call("nvmlEventSetFree", event_set)


def _address(handle: Handle) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
