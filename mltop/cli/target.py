"""The feed that the options ask for."""

from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import click

from mltop.analysis.selection import Selection
from mltop.feeds.demo.scenes import CLUSTER, SCENES
from mltop.feeds.feed import Feed, FeedError, FeedOptions
from mltop.feeds.local import NoSysfsError, check_sysfs, open_feed
from mltop.model.text import printable, valid

if TYPE_CHECKING:
    from mltop.feeds.cluster.feed import ClusterFeed

LONGEST_WINDOW_S = 3600
_RAS_WARNING = "--nccl-ras talks to the job: a status query runs inside its ranks, and such queries have crashed jobs."
_DEMO_HOSTS = ("demo1", "demo2", "demo3", "demo4")


class Target(TypedDict):
    """The values of `options.target`."""

    pids: tuple[int, ...]
    users: tuple[str, ...]
    gpus: tuple[str, ...]
    demo: str | None
    hosts: tuple[str, ...]
    slurm_job: str | None
    via: tuple[str, ...]
    remote_command: str | None
    sysfs: Path
    dcgm_url: str | None


class Watching(Target):
    """The values of `options.watching`."""

    interval_s: float
    duration_s: float | None
    no_stacks: bool
    budget_pct: float | None
    rule_files: tuple[Path, ...]
    nccl_ras: bool


def is_remote(target: Target) -> bool:
    return bool(target["hosts"] or target["slurm_job"] or target["demo"] == CLUSTER)


def open_rounds(wanted: FeedOptions, target: Target, budget_pct: float | None, *, summaries: bool = False) -> Feed:
    """Return the feed of the target. With `summaries`, only the host that is looked at sends details."""
    if (target["via"] or target["remote_command"]) and not (target["hosts"] or target["slurm_job"]):
        raise click.UsageError("--via and --remote-command go with --hosts or --slurm.")
    if wanted.nccl_ras and target["demo"]:
        raise click.UsageError("--nccl-ras does not go with --demo.")
    if is_remote(target):
        feed: Feed = open_cluster(wanted, target, budget_pct, summaries=summaries)
    else:
        require_sysfs(target["sysfs"])
        feed = open_feed(wanted, target["demo"], target["sysfs"], target["dcgm_url"], budget_pct)
    if wanted.nccl_ras and not wanted.interactive:
        click.echo(f"mltop: {_RAS_WARNING}", err=True)
    return feed


def require_sysfs(sysfs: Path) -> None:
    """Raise a usage error if the folder that --sysfs names is not on this machine."""
    try:
        check_sysfs(sysfs)
    except NoSysfsError as error:
        raise click.UsageError(f"{printable(str(error))}.") from None


def require_answer(feed: Feed) -> None:
    """Raises FeedError if no host has answered. Call it after the output, which gives each host's reason."""
    if not feed.answered:
        raise FeedError("no host answered")


def open_headless_feed(watching: Watching, *, list_exited: bool = False, summaries: bool = False) -> Feed:
    """With timelines, for a command that adds its snapshots up."""
    wanted = FeedOptions(
        pids=watching["pids"],
        selection=Selection(watching["users"], watching["gpus"]),
        interval_s=watching["interval_s"],
        stacks=not watching["no_stacks"],
        timeline=True,
        rule_files=watching["rule_files"],
        nccl_ras=watching["nccl_ras"],
        list_exited=list_exited,
    )
    return open_rounds(wanted, watching, watching["budget_pct"], summaries=summaries)


def open_cluster(wanted: FeedOptions, target: Target, budget_pct: float | None, *, summaries: bool) -> "ClusterFeed":
    from mltop.feeds.cluster.feed import ClusterFeed
    from mltop.feeds.cluster.protocol import Start
    from mltop.feeds.cluster.slurm import find_job, transport_to
    from mltop.feeds.cluster.transports import SSH, Transport

    if target["pids"]:
        raise click.UsageError("--pid names a process of this machine, so it does not go with other hosts. Try --user.")
    via, command = target["via"], target["remote_command"]
    job = find_job(target["slurm_job"]) if target["slurm_job"] else None
    hosts = target["hosts"] or (job.hosts if job else _DEMO_HOSTS)
    if job and (foreign := sorted(set(hosts) - set(job.hosts))):
        raise FeedError(f"job {job.id} does not run on {foreign[0]}")
    if via and hosts[1:] and not any("{host}" in word for word in via):
        raise click.UsageError(
            "--via needs {host} where the host's name goes, as in: --via 'kubectl exec -i {host} --'"
        )
    if job and not via:
        transport = transport_to(job, command)
    else:
        transport = Transport(via or (SSH if target["hosts"] else ()), command, job.has_ended if job else None)
    start = Start(
        slurm_job=job.id if job else None,
        users=tuple(map(valid, wanted.selection.users)),
        gpus=tuple(map(valid, wanted.selection.gpus)),
        interval_s=wanted.interval_s,
        stacks=wanted.stacks,
        timeline=wanted.timeline,
        rules=tuple((valid(file.name), file.read_bytes()) for file in wanted.rule_files),
        nccl_ras=wanted.nccl_ras,
        thorough=wanted.thorough,
        list_exited=wanted.list_exited,
        sysfs=valid(str(target["sysfs"])),
        dcgm_url=target["dcgm_url"],
        budget_pct=budget_pct,
        demo=SCENES[0] if target["demo"] == CLUSTER else target["demo"],
    )
    whole = job is not None and len(hosts) == len(job.hosts) and not any(wanted.selection)
    return ClusterFeed(hosts, transport, start, interactive=wanted.interactive, summaries=summaries, whole=whole)
