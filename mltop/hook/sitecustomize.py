"""Lets the same user attach under Yama. It runs at the start of any Python from 3.8 on, where mltop may be absent."""

import os
import sys

_PR_SET_PTRACER, _PR_SET_PTRACER_ANY = 0x59616D61, -1


def allow_attaching() -> None:
    """The permission outlives exec, but not fork. Without Yama the call fails, and nothing is needed."""
    try:
        import _ctypes  # `ctypes` takes several times as long to import

        word = type("word", (_ctypes._SimpleCData,), {"_type_": "L"})
        function = type("function", (_ctypes.CFuncPtr,), {"_flags_": _ctypes.FUNCFLAG_CDECL})
        prctl = function(_ctypes.dlsym(_ctypes.dlopen(None), "prctl"))  # type: ignore[arg-type]

        def allow() -> None:
            prctl(_PR_SET_PTRACER, word(_PR_SET_PTRACER_ANY), word(0), word(0), word(0))

        allow()
        os.register_at_fork(after_in_child=allow)
    except Exception:
        pass


def _hand_over() -> None:
    """To the module that this one hides. `site` treats its absence or its error just as it would without us."""
    folder = os.path.dirname(__file__)
    places = [place for place, entry in enumerate(sys.path) if entry == folder]
    if not places:
        return
    for place in reversed(places):
        del sys.path[place]
    del sys.modules[__name__]
    try:
        __import__(__name__)
    finally:
        sys.path.insert(places[0], folder)  # some launchers make their workers' PYTHONPATH from it


if __name__ == "sitecustomize":
    allow_attaching()
    _hand_over()
