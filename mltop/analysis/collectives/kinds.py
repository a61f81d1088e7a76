"""Names a recorded operation: what it is, what issued it, and the user's line."""

import functools
import re
from importlib import resources
from typing import NamedTuple

import msgspec

from mltop.analysis.profile.origins import Origins
from mltop.model.flight_recorder import RecordedOp
from mltop.model.readings import Frame

_NAME = re.compile(r"(?:\w+:)?(?P<operation>[^ ]*)(?: (?:\d{1,7})(?:->|<-)(?P<peer>\d{1,7}))?")
_VARIANT = re.compile(r"_|base$|into_tensor|(?<=.)coalesced$")
_AUTOGRAD_THREAD, _AUTOGRAD_FILE = "pt_autograd", "torch/autograd/"
_SIZED_BY_OUTPUT = ("recv", "scatter")


class _Issuer(msgspec.Struct):
    name: str
    file: str = ""
    leaf: str = ""
    operation: str = ""
    carries: dict[str, str] = {}


class _Names(msgspec.Struct):
    operations: dict[str, str]
    issuers: list[_Issuer]
    bytes_per_element: dict[int, list[str]]


class NamedOp(NamedTuple):
    name: str
    elements: int
    dtype: str | None
    peer: int | None  # its rank within the group
    issuer: str | None
    carries: str | None
    site: Frame | None
    caller: Frame | None  # the user's line around that


@functools.cache
def _names() -> _Names:
    return msgspec.toml.decode((resources.files(__package__) / "names.toml").read_bytes(), type=_Names)


def name_op(op: RecordedOp, origins: Origins) -> NamedOp:
    match = _NAME.match(op.name)
    assert match
    written = match["operation"]
    name = _names().operations.get(plain := _VARIANT.sub("", written), plain if plain.isalpha() else written)
    depth = origins.user_depth(op.stack)
    if depth is not None and origins.framework_of(op.stack[depth].file):
        depth = None  # a hook on autograd's thread, whose outermost frame is not a program's
    files = [frame.file for frame in op.stack[0 if depth is None else depth + 1 :]]
    if not op.stack and op.thread.startswith(_AUTOGRAD_THREAD):
        files = [_AUTOGRAD_FILE]
    issuer = next((each for each in _names().issuers if files and _fits(each, name, files)), None)
    return NamedOp(
        name=name,
        elements=op.output_elements if name in _SIZED_BY_OUTPUT or not op.input_elements else op.input_elements,
        dtype=op.dtype,
        peer=int(match["peer"]) if match["peer"] else None,
        issuer=issuer.name if issuer else None,
        carries=issuer.carries.get(name) if issuer else None,
        site=None if depth is None else op.stack[depth],
        caller=next((each for each in op.stack[: depth or 0][::-1] if not origins.is_library(each.file)), None),
    )


def size_bytes(op: NamedOp) -> int | None:
    return next((op.elements * size for size, names in _names().bytes_per_element.items() if op.dtype in names), None)


def _fits(issuer: _Issuer, name: str, files: list[str]) -> bool:
    return issuer.operation in ("", name) and issuer.leaf in files[-1] and any(issuer.file in each for each in files)
