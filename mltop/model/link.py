from typing import Annotated

from mltop.model.record import Record, doc


class Link(Record, frozen=True, kw_only=True):
    """An RDMA port or a network interface."""

    name: Annotated[str, doc("Such as `mlx5_0:1` or `eth0`.")]
    kind: Annotated[str, doc("`infiniband`, `roce`, `efa`, `iwarp`, `ethernet`, `ipoib` or `other`.")]
    rdma: Annotated[bool, doc("An RDMA port, and not an IP interface.")] = False
    counted: Annotated[bool, doc("Part of the host's totals. Links stacked on others are not.")] = True
    state: Annotated[str | None, doc("`up`, `down`, or the kernel's word for a state between them.")] = None
    speed_bits_per_s: Annotated[int | None, doc("Line speed.")] = None
    tx_bytes: Annotated[int | None, doc("Total sent.")] = None
    rx_bytes: Annotated[int | None, doc("Total received.")] = None
    tx_bytes_per_s: Annotated[float | None, doc("Sending rate.")] = None
    rx_bytes_per_s: Annotated[float | None, doc("Receiving rate.")] = None
    errors: Annotated[dict[str, int] | None, doc("Totals by error counter, read every 10 s.")] = None
    detail: Annotated[str | None, doc("Cause and remedy of missing figures.")] = None
