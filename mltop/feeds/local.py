"""The feed of this machine, or of the simulated one."""

from pathlib import Path
from typing import TYPE_CHECKING

from mltop.feeds.feed import FeedError, FeedOptions

if TYPE_CHECKING:
    from mltop.feeds.demo.script import NodeRank
    from mltop.feeds.host import HostFeed


class NoSysfsError(FeedError):
    """On the machine where mltop was started, that is wrong usage."""


def check_sysfs(sysfs: Path) -> None:
    """Raise NoSysfsError unless it is a folder. Any other would read as a host without links or AMD GPUs."""
    if not sysfs.is_dir():
        raise NoSysfsError(f"there is no folder {sysfs}, which --sysfs names")


def open_feed(
    wanted: FeedOptions,
    demo: str | None,
    sysfs: Path,
    dcgm_url: str | None,
    budget_pct: float | None,
    node_rank: "NodeRank | None" = None,
) -> "HostFeed":
    check_sysfs(sysfs)
    if demo:
        from mltop.feeds.demo.feed import DemoFeed

        return DemoFeed(wanted, scene=demo, node_rank=node_rank)
    from mltop.collectors.nvml.collector import NvmlCollector

    (nvml := NvmlCollector()).start()  # the driver gets ready while the rest of mltop loads
    from mltop.feeds.live.feed import LiveFeed
    from mltop.feeds.live.machine import MachineOptions

    return LiveFeed(wanted, MachineOptions(sysfs, dcgm_url, budget_pct and budget_pct / 100, nvml))
