"""What a command watches, and the feed for it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from mltop.analysis.selection import Selection
from mltop.cli.printing import (
    print_message,
)
from mltop.feeds.demo.scenes import CLUSTER, SCENES
from mltop.feeds.feed import FeedError, FeedOptions
from mltop.feeds.local import check_sysfs, open_local_feed
from mltop.feeds.ticks import TickingFeed
from mltop.model.text import printable, valid

if TYPE_CHECKING:
    from mltop.feeds.cluster.feed import ClusterFeed

LONGEST_WINDOW_S = 3600
_RAS_WARNING = "--nccl-ras talks to the job: a status query runs inside its ranks, and such queries have crashed jobs."
_DEMO_HOSTS = ("demo1", "demo2", "demo3", "demo4")


class Target(NamedTuple):
    """The values of the options that say what to watch, where, and how it is sampled."""

    pids: tuple[int, ...] = ()
    users: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()
    demo: str | None = None
    hosts: tuple[str, ...] = ()
    slurm_job: str | None = None
    via: tuple[str, ...] = ()
    remote_command: str | None = None
    sysfs: Path = Path("/sys")
    dcgm_url: str | None = None
    interval_s: float = 1.0
    no_stacks: bool = False
    budget_pct: float | None = None
    rule_files: tuple[Path, ...] = ()
    nccl_ras: bool = False

    @property
    def is_remote(self) -> bool:
        return bool(self.hosts or self.slurm_job or self.demo == CLUSTER)

    def feed_options(self, **more: Any) -> FeedOptions:
        """Return the options for a feed. `more` are the fields that follow from the command."""
        return FeedOptions(
            pids=self.pids,
            selection=Selection(self.users, self.gpus),
            interval_s=self.interval_s,
            stacks=not self.no_stacks,
            rule_files=self.rule_files,
            nccl_ras=self.nccl_ras,
            **more,
        )


def open_feed(target: Target, options: FeedOptions, *, summaries: bool = False) -> TickingFeed:
    """Return the target's feed. With `summaries`, only the remote host that is looked at sends details."""
    if (target.via or target.remote_command) and not (target.hosts or target.slurm_job):
        raise click.UsageError("--via and --remote-command go with --hosts or --slurm.")
    if target.nccl_ras and target.demo:
        raise click.UsageError("--nccl-ras does not go with --demo.")
    if target.is_remote:
        feed: TickingFeed = open_cluster(target, options, summaries=summaries)
    else:
        require_sysfs(target.sysfs)
        feed = open_local_feed(options, target.demo, target.sysfs, target.dcgm_url, target.budget_pct)
    if target.nccl_ras and not options.interactive:
        print_message(_RAS_WARNING)
    return feed


def require_sysfs(sysfs: Path) -> None:
    """Raise a usage error if the folder that --sysfs names is not on this machine."""
    try:
        check_sysfs(sysfs)
    except FeedError as error:
        raise click.UsageError(f"{printable(str(error))}.") from None


def require_answer(feed: TickingFeed) -> None:
    """Raise FeedError if no host has answered. Call it after the output, which gives each host's reason."""
    if not feed.answered:
        raise FeedError("no host answered")


def open_cluster(target: Target, options: FeedOptions, *, summaries: bool = False) -> "ClusterFeed":
    from mltop.feeds.cluster.feed import ClusterFeed
    from mltop.feeds.cluster.protocol import Start
    from mltop.feeds.cluster.slurm import find_job, transport_to
    from mltop.feeds.cluster.transports import SSH, Transport

    if target.pids:
        raise click.UsageError("--pid names a process of this machine, so it does not go with other hosts. Try --user.")
    via, command = target.via, target.remote_command
    job = find_job(target.slurm_job) if target.slurm_job else None
    hosts = target.hosts or (job.hosts if job else _DEMO_HOSTS)
    if job and (foreign := sorted(set(hosts) - set(job.hosts))):
        raise FeedError(f"job {job.id} does not run on {foreign[0]}")
    if via and len(hosts) > 1 and not any("{host}" in word for word in via):
        raise click.UsageError(
            "--via needs {host} where the host's name goes, as in: --via 'kubectl exec -i {host} --'"
        )
    if job and not via:
        transport = transport_to(job, command)
    else:
        transport = Transport(via or (SSH if target.hosts else ()), command, job.has_ended if job else None)
    start = Start(
        slurm_job=job.id if job else None,
        users=tuple(map(valid, options.selection.users)),
        gpus=tuple(map(valid, options.selection.gpus)),
        interval_s=options.interval_s,
        stacks=options.stacks,
        timeline=options.timeline,
        rules=tuple((valid(file.name), file.read_bytes()) for file in options.rule_files),
        nccl_ras=options.nccl_ras,
        thorough=options.thorough,
        list_exited=options.list_exited,
        sysfs=valid(str(target.sysfs)),
        dcgm_url=target.dcgm_url,
        budget_pct=target.budget_pct,
        demo=SCENES[0] if target.demo == CLUSTER else target.demo,
    )
    whole = job is not None and len(hosts) == len(job.hosts) and not any(options.selection)
    return ClusterFeed(
        hosts, transport, start, interactive=options.interactive, summaries=summaries, covers_all_hosts=whole
    )
