"""The `__main__.py` of the built kit. It unpacks the kit into a temporary folder, runs it, and deletes the folder.

It needs neither pip nor venv. It uses only the standard library, in syntax that an older Python can read.
"""

import json
import platform
import signal
import sys
import tempfile
import zipfile
from pathlib import Path

# Run with `-I -S`, it sees only the kit's packages. mltop finds py-spy beside it.
MLTOP_SCRIPT = """\
import os, sys
sys.path.insert(0, os.path.dirname(os.path.dirname(__file__)))
from mltop.cli.main import main
main()
"""


def install(kit: zipfile.ZipFile, folder: Path) -> None:
    """Unpack the kit's code and its wheels into `folder`, with the programs in `folder/bin`."""
    for name in kit.namelist():
        if not name.endswith(".whl"):
            kit.extract(name, folder)
            continue
        with kit.open(name) as file, zipfile.ZipFile(file) as wheel:
            wheel.extractall(folder)
    (folder / "bin").mkdir()
    (folder / "bin/mltop").write_text(MLTOP_SCRIPT)
    for program in folder.glob("*.data/scripts/*"):
        program.chmod(0o755)
        program.rename(folder / "bin" / program.name)


def main() -> int:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    with zipfile.ZipFile(Path(__file__).parent) as kit, tempfile.TemporaryDirectory(prefix="gpu-kit-") as folder:
        manifest = json.loads(kit.read("manifest.json"))
        python, arch = ".".join(platform.python_version_tuple()[:2]), platform.machine()
        if (python, arch) != (manifest["python"], manifest["arch"]):
            print(
                f"This kit is for Python {manifest['python']} on {manifest['arch']}. "
                f"Build one for this machine: make gpu-kit ARGS='--python {python} --arch {arch}'",
                file=sys.stderr,
            )
            return 2
        home = Path(folder).resolve()
        install(kit, home)
        sys.path[0] = str(home)
        from tools.gpu_kit.command import main as run_kit

        return run_kit(home, manifest)


if __name__ == "__main__":
    sys.exit(main())
