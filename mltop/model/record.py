"""The base of every model type, and the way a field states its meaning."""

import msgspec


class Record(msgspec.Struct, frozen=True, gc=False):
    pass


def doc(meaning: str) -> msgspec.Meta:
    """Return a field's description, for the JSON Schema and the field reference. The unit is in the field's name."""
    return msgspec.Meta(description=meaning)
