from typing import Annotated

from mltop.model.record import Record, doc


class LinkTrouble(Record, frozen=True, kw_only=True):
    """Something that is wrong with a link, or that is worth knowing about it."""

    kind: Annotated[
        str,
        doc(
            "`down`, `flapping`, `slow` (slower than its siblings), `narrow_pcie`, `saturated` (counters stuck at "
            "their maximum); or the growth of `link_lost`, `signal`, `upstream`, `drops`, `retries`, `slow_receiver`, "
            "`connections`, `congestion` or `misconfiguration` counters."
        ),
    ]
    severity: Annotated[str, doc("`info`, `warning` or `critical`.")]
    counters: Annotated[tuple[str, ...], doc("The counters that show it.")] = ()
    summary: Annotated[str, doc("What it means and what to do, in words.")]


class LinkUser(Record, frozen=True, kw_only=True):
    """A process, or a part of the kernel, that holds an RDMA device. That does not prove traffic."""

    pid: Annotated[int | None, doc("Null for the kernel, and for a process outside this PID namespace.")] = None
    name: Annotated[str | None, doc("The short name of the process, or the kernel module.")] = None
    kernel: Annotated[bool, doc("A part of the kernel, such as the client of a file system.")] = False


class Link(Record, frozen=True, kw_only=True):
    """An RDMA port or a network interface. Its traffic is the whole link's, whoever causes it."""

    name: Annotated[str, doc("Such as `mlx5_0:1` or `eth0`.")]
    kind: Annotated[str, doc("`infiniband`, `roce`, `efa`, `iwarp`, `omnipath`, `ethernet`, `ipoib` or `other`.")]
    rdma: Annotated[bool, doc("An RDMA port, and not an IP interface.")] = False
    virtual: Annotated[
        str | None,
        doc(
            "Null for hardware. Otherwise `bond`, `vlan`, `bridge`, `veth`, `partition` (an IPoIB child), `vf` (an "
            "SR-IOV function), `representor`, `software`, or the kernel's word for it."
        ),
    ] = None
    parents: Annotated[tuple[str, ...], doc("The links that it runs on: a bond's members, a VLAN's interface.")] = ()
    within_parents: Annotated[bool, doc("The counters of its `parents` include its traffic.")] = False
    counted: Annotated[bool, doc("Part of the host's totals. A link whose bytes another one counts is not.")] = True
    driver: Annotated[str | None, doc("Kernel driver.")] = None
    model: Annotated[str | None, doc("The board's id, or else its PCI ids.")] = None
    pci_bus_id: Annotated[str | None, doc("PCI address.")] = None
    pcie_width: Annotated[int | None, doc("PCIe lanes in use.")] = None
    pcie_width_max: Annotated[int | None, doc("PCIe lanes that the card has.")] = None
    nearest_gpus: Annotated[tuple[int, ...], doc("The GPUs nearest on the PCI tree. Others can use it too.")] = ()
    gpu_distance: Annotated[
        str | None, doc("To those GPUs, as in `nvidia-smi topo`: `PIX`, `PXB`, `PHB`, `NODE` or `SYS`.")
    ] = None
    state: Annotated[str | None, doc("`up`, `down`, the kernel's word for a state between them, or `gone`.")] = None
    speed_bits_per_s: Annotated[int | None, doc("Line speed.")] = None
    tx_bytes: Annotated[int | None, doc("Total sent.")] = None
    rx_bytes: Annotated[int | None, doc("Total received.")] = None
    tx_bytes_per_s: Annotated[float | None, doc("Sending rate.")] = None
    rx_bytes_per_s: Annotated[float | None, doc("Receiving rate.")] = None
    estimated: Annotated[bool, doc("Its bytes are worked out from its packets and its parent's bytes.")] = False
    errors: Annotated[
        dict[str, int] | None, doc("Totals by error, retry and congestion counter, read every 5 to 10 s.")
    ] = None
    error_growth: Annotated[
        dict[str, int] | None, doc("By how much those that grew did, within `error_window_s`. Null until read twice.")
    ] = None
    error_window_s: Annotated[float | None, doc("The trailing time that `error_growth` covers, up to 300.")] = None
    troubles: Annotated[tuple[LinkTrouble, ...], doc("The most serious first.")] = ()
    users: Annotated[tuple[LinkUser, ...] | None, doc("Who holds an RDMA port's device. Null where unknown.")] = None
    users_complete: Annotated[bool, doc("No process can be missing from `users`.")] = False
    detail: Annotated[str | None, doc("Cause and remedy of missing figures.")] = None

    @property
    def device(self) -> str:
        """An RDMA port's device: `mlx5_0` for `mlx5_0:1`."""
        return self.name.rpartition(":")[0]
