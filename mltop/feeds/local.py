"""Opens the feed of this machine, or of the simulated one."""

from pathlib import Path
from typing import TYPE_CHECKING

from mltop.feeds.feed import FeedError, FeedOptions

if TYPE_CHECKING:
    from mltop.feeds.demo.script import NodeRank
    from mltop.feeds.host import HostFeed


def check_sysfs(sysfs: Path) -> None:
    """Raise FeedError unless `sysfs` is a folder. Anything else would read as a host without links or AMD GPUs."""
    if not sysfs.is_dir():
        raise FeedError(f"there is no folder {sysfs}, which --sysfs names")


def open_local_feed(options: FeedOptions, node_rank: "NodeRank | None" = None) -> "HostFeed":
    if options.demo:
        from mltop.feeds.demo.feed import DemoFeed

        return DemoFeed(options, scene=options.demo, node_rank=node_rank)
    from mltop.collectors.nvml.collector import NvmlCollector

    (nvml := NvmlCollector()).start()  # the driver gets ready while the rest of mltop loads
    from mltop.feeds.live.feed import LiveFeed

    return LiveFeed(options, nvml)
