"""One file for each kind of finding, with its thresholds, words and advice. A new file is picked up by itself."""

import importlib
import pkgutil

from mltop.diagnosis.kind import Kind

_modules = [importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]
KINDS: dict[str, Kind] = {each.KIND.name: each.KIND for each in sorted(_modules, key=lambda each: each.KIND.order)}
_UNKNOWN = Kind(name="", order=10**6, when="", cure="")


def kind_named(name: str) -> Kind:
    """Return that kind. One that only a later release knows comes last, and explains nothing."""
    return KINDS.get(name, _UNKNOWN)


def kind_order(name: str) -> int:
    return kind_named(name).order
