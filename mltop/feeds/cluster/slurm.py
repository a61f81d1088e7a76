"""Reaches the nodes of a Slurm job through one more step of it."""

import os
import pwd
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mltop.feeds.cluster.host_list import read_hosts
from mltop.feeds.cluster.transports import Transport
from mltop.feeds.feed import FeedError

_ASKING_S = 30
_KEPT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
_STEP = (
    "--overlap",
    "--ntasks-per-node=1",
    "--job-name=mltop",
    "--label",
    "--input=all",
    "--quiet",
    "--mpi=none",
    "--cpu-bind=none",
    # One node's trouble must not end the step on the others.
    "--no-kill",
    "--kill-on-bad-exit=0",
    "--wait=0",
)


class SlurmJob(NamedTuple):
    id: str  # the plain number, also of an array's task
    hosts: tuple[str, ...]
    user: str

    def has_ended(self) -> bool:
        try:
            find_job(self.id, exact=True)
        except FeedError as error:
            return isinstance(error, NotRunning)
        return False


class NotRunning(FeedError):
    pass


def find_job(name: str, *, exact: bool = False) -> SlurmJob:
    """Raises FeedError."""
    try:
        done = subprocess.run(
            ["squeue", "--noheader", f"--jobs={name}", "--states=all", "--format=%A|%T|%N|%u|%i"],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ASKING_S,
            stdin=subprocess.DEVNULL,
            env=_environment(),
        )
    except OSError as error:
        raise FeedError(f"--slurm needs squeue, which cannot be run here: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise FeedError(f"Slurm's controller has not answered for {_ASKING_S} s") from None
    rows = [fields for line in done.stdout.splitlines() if len(fields := line.split("|")) == 5]
    if done.returncode and "Invalid job id" not in done.stderr:
        raise FeedError(f"squeue failed: {' '.join(done.stderr.strip().splitlines()[-1:])}")
    if not rows:
        raise NotRunning(f"Slurm has no job {name}. List yours with: squeue --me")
    # An array's last task has the number of the array itself.
    running = [row for row in rows if row[1] == "RUNNING" and (row[0] == name or not exact)]
    if not running:
        raise NotRunning(f"job {name} is not running, but {rows[0][1].lower()}")
    if running[1:]:
        raise FeedError(f"job {name} has {len(running)} running parts. Name one, such as: --slurm {running[0][4]}")
    number, _, nodes, user, _ = running[0]
    try:
        return SlurmJob(number, read_hosts([nodes]), user)
    except ValueError as error:
        raise FeedError(f"the node list of job {name} is of no use: {error}") from None


class SlurmStep(Transport):
    shared = True

    def __init__(self, job: SlurmJob, remote_command: str | None) -> None:
        super().__init__(["srun"], remote_command, job.has_ended)
        if os.geteuid() and job.user not in (_own_name(), str(os.geteuid())):
            raise FeedError(f"job {job.id} is {job.user}'s, and only its owner can start a step in it")
        self._job = job

    def command(self, hosts: Sequence[str]) -> list[str]:
        # Without both counts, srun takes one node only.
        where = [f"--nodelist={','.join(hosts)}", f"--nodes={len(hosts)}", f"--ntasks={len(hosts)}"]
        return ["srun", f"--jobid={self._job.id}", *where, *_STEP, "/bin/sh", "-c", self.script]

    def environment(self) -> Mapping[str, str]:
        return _environment()


def _environment() -> dict[str, str]:
    """Inside an allocation, its variables would set the shape of our step."""
    return {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT_VARIABLES or not name.startswith(("SLURM_", "SRUN_", "SQUEUE_"))
    }


def _own_name() -> str | None:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return None
