"""Values of any of the model's types, made from the types themselves, so that a new field is covered at once."""

import random
from datetime import datetime, timedelta, timezone

from hypothesis import strategies as st
from msgspec import inspect

_TEXTS = ["", "ok", "é漢😀", "\x1b[2J\x7f\x9b", '\t\n"\\', "@mltop ", "\u2028", "[/a]"]
_LEAVES = {
    inspect.NoneType: [None],
    inspect.BoolType: [False, True],
    inspect.IntType: [0, 1, -1, 2**53 + 1, 2**64 - 1],
    inspect.FloatType: [0.0, 0.1, -2.5, 1 / 3, 1e-7, 1e19],
    inspect.StrType: _TEXTS,
    inspect.BytesType: [b"", b"\n\t\xff"],
    inspect.DateTimeType: [
        datetime(2026, 1, 15, tzinfo=timezone.utc) + timedelta(microseconds=us) for us in (0, 1, 10**11)
    ],
}


def records(kind):
    """From a seed, since a snapshot has more parts than Hypothesis will draw for one example."""
    described = inspect.type_info(kind)
    return st.integers(0, 2**32).map(lambda seed: _make(described, random.Random(seed), 0))


def _make(kind, chance, depth):
    def part(inner):
        return _make(inner, chance, depth + 1)

    count = range(chance.randint(0, 2) if depth < 9 else 0)
    match kind:
        case inspect.Metadata():
            return _make(kind.type, chance, depth)
        case inspect.LiteralType():
            return chance.choice(kind.values)
        case inspect.UnionType():
            return _make(chance.choice(kind.types), chance, depth)
        case inspect.StructType():
            return kind.cls(**{field.name: part(field.type) for field in kind.fields})
        case inspect.NamedTupleType():
            return kind.cls(*(part(field.type) for field in kind.fields))
        case inspect.TupleType():
            return tuple(map(part, kind.item_types))
        case inspect.VarTupleType():
            return tuple(part(kind.item_type) for _ in count)
        case inspect.ListType():
            return [part(kind.item_type) for _ in count]
        case inspect.DictType():
            return {part(kind.key_type): part(kind.value_type) for _ in count}
    return chance.choice(_LEAVES[type(kind)])
