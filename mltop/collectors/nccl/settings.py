"""Reads NCCL's settings in NCCL's own order: the environment, then the user's conf file, then the system's."""

import os
import pwd
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from mltop.collectors.job_files import JobFiles
from mltop.model.secrets.text import mask_variable
from mltop.model.text import valid

VALUE_LIMIT = 200
_FILE_LIMIT_BYTES = 2**20
_MAX_REMARKS = 3

_NAMES_BY_PREFIX = {
    "NCCL_": "ALGO ASYNC_ERROR_HANDLING BLOCKING_WAIT BUFFSIZE COLLNET_ENABLE CONF_FILE CROSS_NIC CUMEM_ENABLE DEBUG "
    "DEBUG_FILE DEBUG_SUBSYS DMABUF_ENABLE MAX_CTAS MAX_NCHANNELS MIN_CTAS MIN_NCHANNELS MNNVL_ENABLE NET "
    "NET_GDR_LEVEL NET_GDR_READ NET_PLUGIN NSOCKS_PERTHREAD NVLS_ENABLE P2P_DISABLE P2P_LEVEL P2P_NET_CHUNKSIZE "
    "PROFILER_PLUGIN PROTO PXN_DISABLE RAS_ADDR RAS_ENABLE SHM_DISABLE SOCKET_FAMILY SOCKET_IFNAME SOCKET_NTHREADS "
    "TOPO_FILE TUNER_PLUGIN",
    "NCCL_IB_": "ADAPTIVE_ROUTING DISABLE GID_INDEX HCA MERGE_NICS PCI_RELAXED_ORDERING QPS_PER_CONNECTION RETRY_CNT "
    "SL SPLIT_DATA_ON_QPS TC TIMEOUT",
    "NCCL_INSPECTOR_": "DUMP_DIR DUMP_MIN_SIZE_BYTES DUMP_THREAD_ENABLE DUMP_THREAD_INTERVAL_MICROSECONDS ENABLE "
    "OTEL_EXPORT PROM_DUMP",
    "TORCH_NCCL_": "ASYNC_ERROR_HANDLING AVOID_RECORD_STREAMS BLOCKING_WAIT DUMP_ON_TIMEOUT ENABLE_MONITORING "
    "HEARTBEAT_TIMEOUT_SEC HIGH_PRIORITY TRACE_BUFFER_SIZE",
    "FI_": "EFA_FORK_SAFE EFA_USE_DEVICE_RDMA EFA_USE_HUGE_PAGE PROVIDER",
}
NAMES = frozenset(prefix + name for prefix, names in _NAMES_BY_PREFIX.items() for name in names.split())
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
_KEPT = NAMES | {"HOSTNAME", "SLURM_JOBID", *_LOCAL_RANKS}
_INTENDED_NAME = re.compile(r"\ufeff?\s*(?:export\s+)?(\w+)")


class Settings(NamedTuple):
    values: Mapping[str, str]  # unmasked, with the few other variables that lead to NCCL's files
    detail: str | None = None

    @property
    def local_rank(self) -> int | None:
        return next((as_integer(self.values[name], 0) for name in _LOCAL_RANKS if name in self.values), None)

    def number(self, name: str, default: int = 0) -> int:
        return as_integer(self.values.get(name), default)


def as_integer(value: str | None, default: int) -> int:
    """Parse an integer as C does: up to the first character that is no digit, and 0 for a word."""
    if not value:
        return default
    number = re.match(r"\s*([+-]?\d{1,18})", value, re.ASCII)
    return int(number[1]) if number else 0


def for_display(values: Mapping[str, str]) -> dict[str, str]:
    return {name: shorten(name, value, VALUE_LIMIT) for name, value in sorted(values.items()) if name in NAMES}


def shorten(name: str, text: str, limit: int) -> str:
    # Masking sees more than is kept, so that a secret across the limit is still recognized.
    masked = mask_variable(name, valid(text[: limit + 1024]))
    return masked if len(masked) <= limit else masked[: limit - 1] + "…"


def read_settings(files: JobFiles, started: float) -> Settings:
    with open(f"/proc/{files.pid}/environ", "rb") as environ:
        entries = [entry.partition("=") for entry in os.fsdecode(environ.read()).split("\0")]
    values = {name: value for name, _, value in reversed(entries) if name in _KEPT}
    remarks: list[str] = []
    for path in filter(None, (values.get("NCCL_CONF_FILE") or _users_file(files), "/etc/nccl.conf")):
        label = shorten("", path, VALUE_LIMIT)
        try:
            with files.open(path) as file:
                found, faults = parse_conf(file.read(_FILE_LIMIT_BYTES))
        except OSError as error:
            if path == values.get("NCCL_CONF_FILE") != os.devnull:
                remarks.append(f"{label} cannot be read: {error.strerror}.")
            continue
        values = found | values
        if file.status.st_size > _FILE_LIMIT_BYTES:
            remarks.append(f"{label} is larger than {_FILE_LIMIT_BYTES >> 20} MiB, and only its start is read.")
        remarks += [f"{label}, {fault}" for fault in faults]
        if file.status.st_mtime > started + 1:
            remarks.append(f"{label} changed after the process started, so NCCL may have read other values.")
    return Settings(values, " ".join(remarks[:_MAX_REMARKS]) or None)


def parse_conf(content: bytes) -> tuple[dict[str, str], list[str]]:
    """Return a conf file's values as NCCL reads them, and remarks on lines that will surprise their author.

    NCCL trims and unquotes nothing, and the first value of a name holds.
    """
    values: dict[str, str] = {}
    faults: dict[str, str] = {}
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        return {}, ["line 1: NCCL ignores a file in UTF-16. Save it as ASCII."]
    for number, line in enumerate(os.fsdecode(content).split("\n"), 1):
        name, equals, value = line.partition("\0")[0].partition("=")
        fault = None
        if "\r" in line.rstrip("\r"):
            faults.setdefault("\r", f"line {number}: a carriage return ends no line for NCCL. Use Unix line ends.")
        if name not in NAMES or not equals:
            if (intended := _INTENDED_NAME.match(line)) and intended[1] in NAMES:
                mark = ", in a file without a byte order mark" if line.startswith("\ufeff") else ""
                fault = f"NCCL ignores it. Write NAME=value and nothing else{mark}."
        elif name in values:
            fault = "NCCL keeps the earlier value of this name." if values[name] != value else None
        else:
            values[name] = value[:1023]
            if "\r" in value:
                fault = "NCCL keeps the carriage return in the value. Save the file with Unix line ends."
            elif value != value.strip(" \t\"'") or "#" in value:
                fault = "NCCL keeps quotes, blanks and comments in the value. Remove them."
        if fault:
            faults.setdefault(fault, f"line {number}: {fault}")
    return values, list(faults.values())


def _users_file(files: JobFiles) -> str | None:
    """Return the path of the user's conf file. NCCL ignores HOME and asks the (container's) user database."""
    with suppress(OSError), files.open("/etc/passwd") as file:
        if entry := re.search(rb"(?m)^[^:\n]*:[^:\n]*:%d:(?:[^:\n]*:){2}([^:\n]*)" % files.uid, file.read(2**22)):
            return f"{os.fsdecode(entry[1])}/.nccl.conf"
    with suppress(KeyError):
        return f"{pwd.getpwuid(files.uid).pw_dir}/.nccl.conf"
    return None
