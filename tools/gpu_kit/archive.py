"""The one file that a run of the kit leaves behind."""

import zipfile
import zlib
from pathlib import Path

from tools.gpu_kit.privacy import Scrubber

MOST_BYTES = 16 * 2**20
_LOG_BYTES = 2**18
_LARGEST_FILE_BYTES = 64 * 2**20
_ENTRY_BYTES = 512  # zip's two headers for a file


class Archive:
    """A zip file that is complete after each addition. All that goes in passes through the scrubber."""

    def __init__(self, path: Path, scrubber: Scrubber, most_bytes: int = MOST_BYTES) -> None:
        self.path = path
        self.left_out: list[str] = []
        self._scrubber = scrubber
        self._room_for_cases = most_bytes * 15 // 16  # the rest is for the results
        zipfile.ZipFile(path, "x").close()

    def add_folder(self, folder: Path) -> None:
        """Add a case's files, the smallest first. Those that do not fit are named in `left_out`."""
        for file in sorted(folder.iterdir(), key=lambda each: each.stat().st_size):
            name = f"{folder.name}/{file.name}"
            content = _read(file)
            data = b"" if content is None else self._scrubber.file(name, content).encode()
            if content is None or not self._fits(data):
                self.left_out.append(name)
            elif data:
                self._write(name, data)

    def add_result(self, name: str, content: str) -> None:
        self._write(name, self._scrubber.file(name, content).encode())

    def _fits(self, data: bytes) -> bool:
        return self.path.stat().st_size + len(zlib.compress(data)) + _ENTRY_BYTES <= self._room_for_cases

    def _write(self, name: str, data: bytes) -> None:
        with zipfile.ZipFile(self.path, "a", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(name, data)


def _read(file: Path) -> str | None:
    """Return a file's text, or only the last lines of a long log. None if it is too large to scrub in time."""
    size = file.stat().st_size
    with file.open("rb") as opened:
        if file.suffix == ".log" and size > _LOG_BYTES:
            opened.seek(size - _LOG_BYTES)
            opened.readline()  # half a secret would not be recognized
        elif size > _LARGEST_FILE_BYTES:
            return None
        return opened.read().decode(errors="replace")
