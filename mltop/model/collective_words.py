"""Collectives and process groups in words, for findings and screens alike."""

from mltop.model.process_group import CollectiveKind
from mltop.model.units import plural

P2P = {"send": "to", "recv": "from"}


def operation(kind: CollectiveKind) -> str:
    """Return `all_reduce`, `send to rank 2` or `DDP's all_reduce of gradients`."""
    peer = f" {P2P[kind.name]} rank {kind.peer}" if kind.name in P2P and kind.peer is not None else ""
    issuer, carries = f"{kind.issuer}'s " if kind.issuer else "", f" of {kind.carries}" if kind.carries else ""
    return f"{issuer}{kind.name}{carries}{peer}"


def sized_operation(kind: CollectiveKind, *, dtype: bool = False) -> str:
    """Return `all_reduce (1 element)`, or with `dtype`, `all_reduce (1 float32 element)`."""
    if kind.elements is None:
        return operation(kind)
    return (
        f"{operation(kind)} ({plural(kind.elements, f'{kind.dtype} element' if dtype and kind.dtype else 'element')})"
    )


def group_title(name: str, description: str | None) -> str:
    """Return `the default group`, `group mesh_tp` or `group 3`."""
    return "the default group" if _is_default(name, description) else f"group {description or name[:8]}"


def group_label(name: str, description: str | None) -> str:
    """Return `default`, `mesh_tp` or `group 3`, for a table."""
    return "default" if _is_default(name, description) else description or f"group {name[:8]}"


def _is_default(name: str, description: str | None) -> bool:
    return description == "default_pg" or name == "0"
