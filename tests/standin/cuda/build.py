"""Compiles the engine, and the stand-in runtime for an installed CUDA build of PyTorch."""

import functools
import re
import subprocess
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

from tests import needs

_SOURCES = Path(__file__).parent
_FLAGS = "-std=gnu11", "-O2", "-Wall", "-Werror", "-fPIC", "-pthread"
# These headers are C++ only, and nccl.h would include them.
_SKIPPED_HEADERS = "-D__CUDA_FP16_H__", "-D__CUDA_BF16_H__", "-D__CUDA_FP8_H__"
_LIBRARIES = "torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc"
_REPLACED = re.compile(r"\b(?:__cuda|cuda[A-Z]|cu[A-Z]|cublas|nccl)\w+")
# What stands in for each function that PyTorch imports and runtime/ does not define. The first match counts.
_DEFAULTS = {
    "cublas?gemmStridedBatched": "gemm_batched",
    "cublas*[gG]emm*": "gemm",
    "cublas?gemv*": "small_blas_kernel",
    "cublas*[dD]ot*": "small_blas_kernel",
    "cublas*Create*": "make_handle",
    "cublasLt*Destroy": "free_handle",
    "*": "do_nothing",
}


@functools.cache
def engine():
    library = Path(_folder().name, "engine.so")
    _run("cc", *_FLAGS, "-shared", "-o", library, _SOURCES / "engine.c", "-lm")
    return library


@functools.cache
def runtime(python):
    """Returns the library to preload. It has the driver's name, so PyTorch finds it when it opens the driver."""
    packages = Path(_run(python, "-c", "import importlib.util as u; print(u.find_spec('torch').origin)")).parents[1]
    folder = Path(tempfile.mkdtemp(dir=_folder().name))
    headers = [f"-isystem{packages}/nvidia/{name}/include" for name in ("cu13", "nccl")]
    _run("cc", *_FLAGS, *_SKIPPED_HEADERS, *headers, "-r", "-o", folder / "own.o", *(_SOURCES / "runtime").glob("*.c"))
    imported = _run("nm", "-D", "--undefined-only", *(packages / f"torch/lib/lib{name}.so" for name in _LIBRARIES))
    missing = set(_REPLACED.findall(imported)) - set(_run("nm", "--defined-only", folder / "own.o").split())
    (folder / "aliases").write_text("\n".join(f"--defsym={name}={_default(name)}" for name in sorted(missing)))
    library = folder / "libcuda.so.1"
    linking = f"-Wl,-soname,{library.name},-Bsymbolic,@{folder}/aliases"
    _run("cc", *_FLAGS, "-shared", linking, "-o", library, folder / "own.o", "-ldl")
    return library


def _default(name):
    return next(target for glob, target in _DEFAULTS.items() if fnmatchcase(name, glob))


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="cuda-standin-")


def _run(program, *arguments):
    done = subprocess.run([needs.program(program), *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"cannot build the CUDA stand-in:\n{done.stderr}")
    return done.stdout.strip()
