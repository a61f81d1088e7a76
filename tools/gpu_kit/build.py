"""Builds the kit: a zip file that Python runs, with the wheels of mltop and its dependencies inside.

python -m tools.gpu_kit.build [--python 3.12] [--arch x86_64] [--output dist]
"""

import argparse
import email
import json
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from packaging.requirements import Requirement

KIT = Path(__file__).parent
ROOT = KIT.parents[1]
MOST_BYTES = 64 * 2**20
# pip matches these exactly. The newest needs glibc 2.28, as PyTorch's own wheels do.
PLATFORMS = ("manylinux_2_28", "manylinux_2_17", "manylinux2014", "manylinux_2_12", "manylinux_2_5", "manylinux1")


def build(python: str, arch: str, output: Path) -> Path:
    """Write the kit for that Python version and processor into the folder `output`, and return its path."""
    output.mkdir(parents=True, exist_ok=True)
    path = output / f"mltop-gpu-kit-py{python}-{arch}.pyz"
    with tempfile.TemporaryDirectory() as folder:
        wheels = collect_wheels(python, arch, Path(folder))
        manifest = {"python": python, "arch": arch, "commit": commit(), "wheels": [wheel.name for wheel in wheels]}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as kit:
            kit.write(KIT / "launcher.py", "__main__.py")
            kit.writestr("manifest.json", json.dumps(manifest))
            kit.writestr("tools/__init__.py", "")  # or an installed package of that name would come first
            for source in sorted(KIT.rglob("*.py")):
                kit.write(source, source.relative_to(ROOT))
            for wheel in wheels:
                kit.write(wheel, f"wheels/{wheel.name}", zipfile.ZIP_STORED)
    if (size := path.stat().st_size) >= MOST_BYTES:
        path.unlink()
        sys.exit(f"The kit would take {size >> 20} MiB, and must stay under {MOST_BYTES >> 20}.")
    return path


def collect_wheels(python: str, arch: str, folder: Path) -> list[Path]:
    """Build mltop's wheel in `folder`, download those of its dependencies beside it, and return them all."""
    run_module("hatchling", "build", "--target", "wheel", "--directory", str(folder))
    (own,) = folder.glob("*.whl")
    target = [f"--python-version={python}", *(f"--platform={platform}_{arch}" for platform in PLATFORMS)]
    run_module("pip", "download", "--quiet", "--only-binary=:all:", f"--dest={folder}", *target, *requires(own, python))
    return sorted(folder.glob("*.whl"))


def requires(wheel: Path, python: str) -> list[str]:
    """Return what a wheel needs on that Python version. pip would judge its markers by the Python that runs pip."""
    with zipfile.ZipFile(wheel) as files:
        (name,) = (each for each in files.namelist() if each.endswith(".dist-info/METADATA"))
        listed = map(Requirement, email.message_from_bytes(files.read(name)).get_all("Requires-Dist", []))
    target = {"python_version": python, "python_full_version": f"{python}.0", "extra": ""}
    return [f"{each.name}{each.specifier}" for each in listed if not each.marker or each.marker.evaluate(target)]


def run_module(*arguments: str) -> None:
    done = subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{arguments[0]} failed:\n{done.stderr[-2000:]}")


def commit() -> str | None:
    """Return the checkout's commit, with `-dirty` if files have changed since."""
    try:
        return subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=ROOT, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def main() -> None:
    parser = argparse.ArgumentParser(description="Build the GPU kit.")
    parser.add_argument("--python", default="3.12", help="the Python version of the GPU machine")
    parser.add_argument("--arch", default="x86_64", choices=["x86_64", "aarch64"], help="its processor")
    parser.add_argument("--output", default="dist", type=Path, help="the folder for the kit")
    options = parser.parse_args()
    path = build(options.python, options.arch, options.output)
    print(f"Built {path} ({path.stat().st_size / 2**20:.1f} MiB). On the GPU machine: python3 {path.name}")


if __name__ == "__main__":
    main()
