"""Takes secrets, and the names of the machine and its user, out of every file that goes into the archive."""

import functools
import hashlib
import json
import os
import pwd
import re
import socket
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mltop.model.secrets.named import MASK, is_secret, mask_named

KIT = "/kit"  # in place of the kit's temporary folder. Only command lines that run something in it are kept.
# JSON fields of mltop's output and of PyTorch's traces, with what replaces their text.
_PRIVATE_FIELDS = {
    "host": "host",
    "host_name": "host",
    "hostname": "host",
    "user": "user",
    "container": MASK,
    "pod": MASK,
    "slurm_job": MASK,
}
# Elements of `nvidia-smi -q -x`. A process's name can be its whole command line.
_PRIVATE_ELEMENT = re.compile(r"<(process_name|\w*serial\w*|pdi|\w*guid|clusterUuid|hostname)>.*?</\1>", re.DOTALL)
_GPU_UUID = re.compile(r"\b(GPU|MIG)-([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")
# Not loopback, and not a version in a file's name.
_IP_ADDRESS = re.compile(r"(?<![\w.-])(?!127\.)(?:(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)\.){3}\d{1,3}(?![\w-]|\.\w)")
# Shorter ones, such as the `1` of `USE_AUTH=1`, would match everywhere.
_SHORTEST_SECRET, _SHORTEST_HOST = 6, 4


def holds_secret(name: str, value: str) -> bool:
    """Whether an environment variable looks like a token, key or password, or contains one."""
    return bool(value and is_secret(name)) or mask_named(value) != value


class Scrubber:
    """Rewrites text for the archive. `folders` maps private paths to their replacements."""

    def __init__(self, environment: Mapping[str, str], host: str, user: str, folders: Mapping[str, str]) -> None:
        secrets = [value for name, value in environment.items() if holds_secret(name, value)]
        patterns = [
            *((re.escape(value), MASK) for value in secrets if len(value) >= _SHORTEST_SECRET),
            *(
                (rf"(?<![\w/.-]){re.escape(path)}(?![\w.-])", folders[path])
                for path in sorted(folders, key=len, reverse=True)
                if path not in ("", "/", "/usr", "/usr/local")
            ),
            *(
                (rf"(?<![\w-]){re.escape(name)}(?![\w-])", "host")
                for name in (host, host.partition(".")[0])
                if len(name) >= _SHORTEST_HOST
            ),
            (rf"(?<=/){re.escape(user)}(?=/)", "user"),
        ]
        self._replacements = [(re.compile(pattern), replacement) for pattern, replacement in patterns]
        self._string = functools.cache(self.text)  # a recording repeats its strings in every snapshot

    @classmethod
    def for_this_machine(cls, kit_folder: Path) -> "Scrubber":
        try:
            user = pwd.getpwuid(os.getuid()).pw_name
        except KeyError:
            user = os.environ.get("USER") or "user"
        folders = {
            os.path.expanduser("~").rstrip("/"): "/home/user",
            sys.base_prefix: "/python",
            sys.prefix: "/python",
            str(kit_folder): KIT,
        }
        return cls(os.environ, socket.gethostname(), user, folders)

    def file(self, name: str, content: str) -> str:
        """Return a file's content as it may be published. JSON that was cut short is left out."""
        if name.endswith(".jsonl"):
            return "".join(map(self._json, content.splitlines()))
        if name.endswith(".json"):
            return self._json(content)
        content = _PRIVATE_ELEMENT.sub(rf"<\1>{MASK}</\1>", content)
        return _IP_ADDRESS.sub("0.0.0.0", self.text(content)) if name.endswith(".log") else self.text(content)

    def text(self, text: str) -> str:
        for pattern, replacement in self._replacements:
            text = pattern.sub(replacement, text)
        return _GPU_UUID.sub(_pseudonym, mask_named(text))

    def _json(self, document: str) -> str:
        try:
            return json.dumps(self._value(json.loads(document), ""), separators=(",", ":")) + "\n"
        except ValueError:
            return ""

    def _value(self, value: Any, field: str) -> Any:
        if isinstance(value, dict):
            cleaned = {name: self._value(each, name) for name, each in value.items()}
            return cleaned | {"name": "host"} if field == "host" else cleaned
        if isinstance(value, list):
            items = [self._value(each, field) for each in value]
            is_foreign_command = field == "command" and not any(str(word).startswith(f"{KIT}/") for word in items)
            return [MASK] if is_foreign_command else items
        if not isinstance(value, str):
            return value
        if field in ("address", "addresses"):
            return "0.0.0.0"
        return _PRIVATE_FIELDS.get(field) or self._string(value)


def _pseudonym(found: re.Match[str]) -> str:
    """Another UUID, the same in every file, so that readings can still be matched."""
    return f"{found[1]}-{uuid.UUID(bytes=hashlib.sha256(found[2].encode()).digest()[:16])}"
