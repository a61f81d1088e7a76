"""One process's lines in NCCL's debug log, which other ranks and earlier runs may share."""

import errno
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from mltop.collectors.descriptors import held_by
from mltop.collectors.job_files import JobFiles, PathOrFd
from mltop.collectors.nccl.settings import NAMES, Settings, shorten
from mltop.collectors.nccl.tail import ReadLimits, Tail
from mltop.model.nccl import NcclLog

# NCCL logs its transport at the start of a run, and warnings come at the end.
READ_LIMITS = ReadLimits(step_bytes=2 * 2**20, head_bytes=16 * 2**20, backlog_bytes=16 * 2**20)
MAX_WARNINGS = 5
_WARNING_LIMIT = 300
_MAX_PORTS = 64
_MAX_STARTING = 1024

_ENABLE = "For a log, start it with NCCL_DEBUG=INFO and NCCL_DEBUG_FILE=/tmp/nccl.%h.%p.log."
_LEVELS_WITH_FILE = ("WARN", "INFO", "ABORT", "TRACE")
_OWN_DESCRIPTOR = re.compile(r"/(?:dev|proc/self)/fd/(\d{1,6})")
_PORT = r"(?<![\w.:-])([\w.-]{1,64}:\d{1,3})[:\d]*/"
_INTERFACE = r"\[\d+\]([\w.-]{1,15}):"
_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}

_FACTS: dict[str, Callable[[NcclLog, re.Match[str]], dict[str, Any]]] = {
    r"[NR]CCL version (?:: )?(\d{1,3}\.\d{1,3}\.\d{1,3})": lambda _, match: {"version": match[1]},
    r"Using network ([\w .+-]{1,40})$": lambda _, match: {"network": match[1]},
    r"NET/OFI Selected [Pp]rovider is (\w{1,40})": lambda _, match: {"provider": match[1]},
    r"NET/IB ?: No device found": lambda *_: {"no_rdma_device": True},
    # Other lines begin the same way and name none.
    r"NET/IB ?: Using([^;]*)": lambda log, match: {"rdma_ports": _names(_PORT, match[1]) or log.rdma_ports},
    r"NET/Socket ?: Using(.*)": lambda log, match: {"interfaces": _names(_INTERFACE, match[1]) or log.interfaces},
    r"comm \S+ rank \d+ nRanks \d+ nNodes (\d{1,9}) (.*MNNVL 1)?": lambda log, match: {
        "nodes": max(log.nodes or 0, int(match[1])),
        "multi_node_nvlink": log.multi_node_nvlink or bool(match[2]),
    },
    r"(?:Channel|Ring) .* via NET/([\w .+-]{1,40})/\d(.*)": lambda log, match: {
        "network": match[1],
        "gpu_direct": bool(log.gpu_direct) or "/GDRDMA" in match[2],
    },
}
_PATTERNS = [(re.compile(pattern), change) for pattern, change in _FACTS.items()]
# From 2.29 on, a START has the rank in front. That of a split has no space before its dash.
_STAGE = re.compile(r"(?:\[Rank \d+\] )?(?:\w+ )?comm (\S{1,20}) .*- (?:Init|Abort|Destroy) (START|COMPLETE)")
# A process logs this once. With NCCL_OOB_NET_ENABLE, a second line names a device and port instead of an address.
_BOOTSTRAP = re.compile(r"Bootstrap ?: Using .*<\d+>")
_SETTING = re.compile(r"(\w+) set by environment to (.*?)\.?$")
# Lines for each collective can run to millions, so the search passes over all that cannot match the above.
_MESSAGE_PREFIXES = rb"[NR]CCL[ _]|Using |NET/[IOS]|comm |ncclComm|\[Rank |Channel |Ring |Bootstrap"


class DebugLog:
    def __init__(self, own_pid: int, hosts: Sequence[str], started: float) -> None:
        """`hosts` are the names that the process may know its host by."""
        self._own_pid = own_pid
        self._hosts = list(dict.fromkeys(host.partition(".")[0] for host in hosts))
        self._host = re.compile(rb"(?<![\w-])(?:%s)\Z" % b"|".join(re.escape(os.fsencode(h)) for h in self._hosts))
        self._line = re.compile(
            rb":%d:\d+ \[-?\d+\] (?:NCCL INFO ((?:%s).{0,2048})|.{0,200}?NCCL WARN (.{1,2048}))"
            % (own_pid, _MESSAGE_PREFIXES)
        )
        self._tail = Tail(READ_LIMITS, started)
        self._location: PathOrFd | None = None
        self._skipped = False
        self._starting: set[str] = set()  # communicators, of which several can be set up at once
        self._last_settings: dict[str, str] = {}  # the settings logged since the last other known message
        self.facts: NcclLog | None = None
        self.settings: dict[str, str] = {}  # including those set by the program, which /proc does not show
        self.detail = _ENABLE

    @property
    def behind(self) -> bool:
        return self._location is not None and self._tail.behind

    def locate(self, files: JobFiles, settings: Settings) -> None:
        pattern, level = settings.values.get("NCCL_DEBUG_FILE"), settings.values.get("NCCL_DEBUG", "").upper()
        self.detail = "Its log names no network so far." if level in _LEVELS_WITH_FILE[1:] else _ENABLE
        if not pattern or (level and level not in _LEVELS_WITH_FILE):
            self._location = 1
        elif own := _OWN_DESCRIPTOR.fullmatch(pattern):
            self._location = int(own[1])
        elif pattern in _STREAMS:
            self._location = _STREAMS[pattern]
        elif not isinstance(self._location, int):
            # Its own descriptor still leads to the file after a rename or a change of folder.
            paths = [_expand(pattern, host, self._own_pid) for host in self._hosts]
            endings = tuple(f"/{os.path.basename(path)}" for path in paths)
            held = (number for number, target in held_by(files.pid) if target.endswith(endings))
            self._location = next(held, paths[0])

    def read(self, files: JobFiles) -> None:
        if self._location is None:
            return
        try:
            with files.open(self._location) as file:
                lines, skipped = self._tail.read(file)
        except OSError as error:
            if error.errno == errno.EINVAL and self.detail != _ENABLE:
                self.detail = f"Its log is not a regular file, and reading it would consume the job's output. {_ENABLE}"
            elif self.detail != _ENABLE:
                self.detail = f"Its log cannot be read: {error.strerror}."
            self._location = None
            return
        if skipped:
            self._skipped, self._starting = True, set()
            self.facts = self.facts and replace(self.facts, skipped=True, starting=False)
        self.parse(lines)

    def parse(self, lines: bytes) -> None:
        warnings: list[bytes] = []
        for line in self._line.finditer(lines):
            if not self._host.search(lines, max(line.start() - 70, 0), line.start()):
                continue
            message = (line[1] or b"").decode(errors="replace").strip()
            if _BOOTSTRAP.match(message):
                # Earlier lines are from an earlier run with this PID, except the settings that chose the interface.
                self.facts, self.settings, self._skipped, self._starting = None, self._last_settings, False, set()
                warnings = []
            self.facts = self.facts or NcclLog(skipped=self._skipped)
            if line[2]:
                warnings.append(line[2])
            else:
                self.facts = self._apply_message(self.facts, message)
        if self.facts and warnings:
            newest = list(dict.fromkeys(reversed(warnings)))[:MAX_WARNINGS]
            texts = [shorten("", warning.decode(errors="replace").strip(), _WARNING_LIMIT) for warning in newest]
            kept = list(dict.fromkeys([*texts, *reversed(self.facts.warnings)]))[:MAX_WARNINGS]
            self.facts = replace(self.facts, warnings=tuple(reversed(kept)))

    def _apply_message(self, facts: NcclLog, message: str) -> NcclLog:
        for pattern, change in _PATTERNS:
            if match := pattern.match(message):
                self._last_settings = {}
                return replace(facts, **change(facts, match))
        if match := _STAGE.match(message):
            self._last_settings = {}
            if match[2] == "COMPLETE":
                self._starting.discard(match[1])
            elif len(self._starting) < _MAX_STARTING:
                self._starting.add(match[1])
            return replace(facts, starting=bool(self._starting))
        if (match := _SETTING.match(message)) and match[1] in NAMES:
            self.settings = self.settings | {match[1]: match[2]}
            self._last_settings = self._last_settings | {match[1]: match[2]}
        return facts


def _names(pattern: str, text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(re.findall(pattern, text)))[:_MAX_PORTS]


def _expand(pattern: str, host: str, pid: int) -> str:
    return re.sub("%([%hp])", lambda match: {"%": "%", "h": host, "p": str(pid)}[match[1]], pattern)
