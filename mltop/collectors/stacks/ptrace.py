"""Explains why a process's memory cannot be read, and names the command that helps."""

import os
import shlex
import site
from typing import NamedTuple

import psutil

from mltop.collectors.relaunch import own_command, relaunch_line, was_started_by_run
from mltop.collectors.sysfs import read_fields, read_int
from mltop.model.readings import Gap
from mltop.model.text import valid

_CAP_SYS_PTRACE = 1 << 19
_CONTAINER_REMEDY = (
    "Start it with: docker run --cap-add SYS_PTRACE (in Kubernetes, add SYS_PTRACE to securityContext.capabilities)"
)
_YAMA = "Yama forbids attaching (kernel.yama.ptrace_scope={})."
_FOR_ALL = "or allow it for all users until the next boot: sudo sysctl kernel.yama.ptrace_scope=0"


class Rights(NamedTuple):
    uid: int
    yama_scope: int  # 0 without Yama
    has_capability: bool
    could_gain_capability: bool  # False in a container that dropped it, where sudo does not help


def read_rights() -> Rights:
    status = read_fields("/proc/self/status", ":")
    effective, bounding = (int(status.get(name, "0"), 16) & _CAP_SYS_PTRACE != 0 for name in ("CapEff", "CapBnd"))
    return Rights(os.geteuid(), read_int("/proc/sys/kernel/yama/ptrace_scope") or 0, effective, bounding)


def explain_denial(pid: int) -> Gap | None:
    try:
        process = psutil.Process(pid)
        uid, user = process.uids().real, valid(process.username())
    except psutil.Error:
        return None
    rights = read_rights()
    foreign = None if uid == rights.uid else f"It belongs to another user ({user})."
    as_root = f"{sudo_command()} --pid {pid}"
    if rights.yama_scope == 1 and not (foreign or rights.has_capability):
        return Gap("denied", _explain_yama(rights, process, as_root))
    return Gap("denied", find_obstacle(rights, foreign, as_root) or _explain_other(rights, pid))


def find_obstacle(rights: Rights, foreign: str | None, as_root: str) -> str | None:
    """Return the cause and remedy if sampling is forbidden, or None. `foreign` is the cause for another user's job."""
    if rights.yama_scope >= 3:
        return "Yama forbids attaching until the next boot. An admin must set kernel.yama.ptrace_scope below 3 for it."
    if rights.has_capability or not (foreign or rights.yama_scope):
        return None
    if not rights.could_gain_capability:
        return f"This container lacks the SYS_PTRACE capability. {_CONTAINER_REMEDY}"
    if foreign:
        return f"{foreign} Run: {as_root}"
    return f"{_YAMA.format(rights.yama_scope)} Run: {as_root}  {_FOR_ALL}"


def sudo_command() -> str:
    """Return the command that starts this installation as root, whose PATH and user packages differ."""
    user_packages = ["env", f"PYTHONUSERBASE={site.USER_BASE}"] if __file__.startswith(f"{site.USER_SITE}/") else []
    return valid(shlex.join(["sudo", *user_packages, *own_command()]))


def _explain_yama(rights: Rights, process: psutil.Process, as_root: str) -> str:
    """Return the remedies for Yama's scope 1. `mltop run` comes first, since a cluster's user can do no more."""
    if was_started_by_run(process):
        remedy = (
            "`mltop run` had no effect: Python skips its hook with -E, -I or -S, or the job changed its privileges."
        )
    else:
        remedy = f"Start the job with `{relaunch_line(process)}`."
    if rights.could_gain_capability:
        return f"{_YAMA.format(1)} {remedy} With sudo, it needs no restart: {as_root}  {_FOR_ALL}"
    return f"{_YAMA.format(1)} {remedy} Or give this container the SYS_PTRACE capability. {_CONTAINER_REMEDY}"


def _explain_other(rights: Rights, pid: int) -> str:
    if not rights.could_gain_capability:
        return f"This container lacks the SYS_PTRACE capability. {_CONTAINER_REMEDY}"
    if not rights.has_capability:
        return f"It changed its user, group or privileges. Run: {sudo_command()} --pid {pid}"
    return "A security policy (seccomp, AppArmor, SELinux) forbids attaching. Look for its denial with: dmesg"
