"""The values of the options: how each is read, checked and completed."""

import math
import os
import pwd
import re
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mltop.analysis.profile.rule_files import RulesError
from mltop.analysis.profile.ruleset import load_ruleset
from mltop.collectors.dcgm import normalize_url
from mltop.feeds.cluster.host_list import read_hosts
from mltop.model.text import printable

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


class Number(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        return number if math.isfinite(number) else self.fail(f"{value!r} is not a number.", param, ctx)


class SceneChoice(click.Choice):  # type: ignore[type-arg]  # generic only from click 8.2 on
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if ctx and value in getattr(ctx.command, "commands", ()):
            raise click.UsageError(f"Options follow the command: mltop {value} [OPTIONS]")
        return super().convert(value, param, ctx)


def words(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> tuple[str, ...]:
    """Return the words of a repeated option, split at commas and blanks, as in `--pid "$(pgrep python)"`."""
    found = tuple(word for value in given for word in value.replace(",", " ").split())
    if given and not found:
        raise click.BadParameter("it is empty.")
    return found


def pids(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> tuple[int, ...]:
    found = words(ctx, param, given)
    for word in found:
        if not (word.isdecimal() and len(word) < 20):
            raise click.BadParameter(f"{word!r} is not a PID.")
    return tuple(map(int, found))


def users(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> tuple[str, ...]:
    def name(word: str) -> str:
        try:
            return pwd.getpwuid(int(word)).pw_name if word.isdecimal() else word
        except (KeyError, OverflowError, ValueError):
            return word

    return tuple(map(name, words(ctx, param, given)))


def hosts(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> tuple[str, ...]:
    try:
        return read_hosts(given) if given else ()
    except ValueError as error:
        raise click.BadParameter(printable(str(error))) from None


def slurm_job(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    if value is not None and not re.fullmatch(r"[0-9]{1,10}([_+][0-9]{1,10})?", value.strip()):
        raise click.BadParameter(f"{value!r} is no job id. List yours with: squeue --me")
    return value and value.strip()


def via(ctx: click.Context, param: click.Parameter, value: str | None) -> tuple[str, ...]:
    try:
        found = tuple(shlex.split(value or ""))
    except ValueError as error:
        raise click.BadParameter(f"{str(error).lower()}.") from None
    if value is not None and not found:
        raise click.BadParameter("it is empty.")
    return found


def remote_command(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    if value is not None and not value.strip():
        raise click.BadParameter("it is empty.")
    return value and value.strip()


def dcgm_url(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    try:
        return None if value is None else normalize_url(value)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def rule_files(ctx: click.Context, param: click.Parameter, files: tuple[Path, ...]) -> tuple[Path, ...]:
    try:
        if files:
            load_ruleset(files)
    except RulesError as error:
        raise click.BadParameter(printable(str(error))) from None
    return files


def negated(ctx: click.Context, param: click.Parameter, given: bool) -> bool:
    return not given


def ascii_only(ctx: click.Context, param: click.Parameter, asked: bool) -> bool:
    # Python writes UTF-8 in the C locale too, but tmux and screen then do not show it.
    locale = os.environ.get("LC_ALL") or os.environ.get("LANG")
    return asked or sys.stdout.encoding != "utf-8" or locale in ("C", "POSIX")


def complete_pid(ctx: click.Context, param: click.Parameter, typed: str) -> list["CompletionItem"]:
    from click.shell_completion import CompletionItem

    from mltop.collectors.processes.collector import ProcessCollector

    found = (reading.process for reading in ProcessCollector(load_ruleset().libraries, ()).read((), ()))
    return [
        CompletionItem(str(process.pid), help=printable(" ".join(process.command))[:80])
        for process in found
        if process.framework and str(process.pid).startswith(typed)
    ]


def complete_user(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    return [entry.pw_name for entry in pwd.getpwall() if entry.pw_name.startswith(typed)]
