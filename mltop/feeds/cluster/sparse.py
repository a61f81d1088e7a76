"""Leaves out the fields that have their default value, which are most. Decoding puts them back."""

import functools
from typing import Any

import msgspec


def without_defaults(value: Any) -> Any:
    """Return what to encode in place of a record: a dict of its other fields, and likewise for the records in them."""
    if type(value) is tuple:
        return [without_defaults(each) for each in value]
    if not isinstance(value, msgspec.Struct) or value.__struct_config__.array_like:
        return value
    fields = zip(_defaults(type(value)), msgspec.structs.astuple(value), strict=True)
    sparse = {name: without_defaults(each) for (name, default), each in fields if each != default}
    tag = value.__struct_config__.tag
    return sparse if tag is None else {value.__struct_config__.tag_field: tag, **sparse}


@functools.cache
def _defaults(kind: type[msgspec.Struct]) -> list[tuple[str, Any]]:
    return [(each.encode_name, each.default) for each in msgspec.structs.fields(kind)]
