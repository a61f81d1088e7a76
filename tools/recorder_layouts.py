"""Generates the table of where PyTorch's flight recorder keeps what the reader needs, from each wheel's own headers.

    pip download --no-deps torch==2.8.0 && unzip torch-2.8.0-*.whl 'torch/include/*' torch/version.py -d 2.8.0
    python -m tools.recorder_layouts 2.8.0/torch ...

Releases in the table stay there. It needs g++ for x86-64 and for aarch64 (Debian: g++-aarch64-linux-gnu). Nothing
compiled is run: the offsets are read from the assembly.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.python_layouts import MACHINES

TABLE = Path(__file__).parents[1] / "mltop/collectors/interpreter/flight_recorder/layouts.json"

# Most of PyTorch comes in through these, and takes a minute to compile. No offset depends on them.
_SKIPPED = "ATen/ATen.h", "torch/csrc/jit/runtime/interpreter.h", *(
    f"torch/csrc/distributed/c10d/{name}" for name in ("TraceUtils.h", "logger.hpp")
)  # fmt: skip
_PRELUDE = """
#include <map>
#include <thread>
#include <c10/core/Allocator.h>
#include <c10/core/ScalarType.h>
#include <c10/util/ApproximateClock.h>
#include <c10/util/SmallVector.h>
namespace at { class Tensor; }
namespace c10 {
struct Event;
struct IValue { IValue(const char*); };
template <class...> class List;
template <class...> class Dict;
}
namespace torch::jit { struct StackEntry {}; }
namespace c10d {
struct ProcessGroupStatus;
int getCvarInt(std::vector<std::string>, int);
bool getCvarBool(std::vector<std::string>, bool);
}
#include <torch/csrc/profiler/combined_traceback.h>
#include <torch/csrc/distributed/c10d/FlightRecorder.hpp>
using Recorder = c10d::FlightRecorder<c10::Event>;
using Entry = Recorder::Entry;
using Traceback = torch::CapturedTraceback;
#define DTYPE(_, name) extern const long dtype_##name = long(c10::ScalarType::name) + 1;
AT_FORALL_SCALAR_TYPES_WITH_COMPLEX_AND_QINTS(DTYPE)
static_assert(sizeof(Traceback::PyFrame) == 16 && offsetof(Traceback::PyFrame, lasti) == 8);
static_assert(sizeof(std::string) == 32 && sizeof(c10::ScalarType) == 1);
static_assert(sizeof(Entry::sizes_) == 16 + 8 * 8 && sizeof(Entry::input_dims_) == 16 + 4 * 8);
"""
# Each field of `Layout`: `struct:member`, or a C++ expression.
FIELDS = {
    "enabled": "Recorder:enabled_",
    "entries": "Recorder:entries_",
    "capacity": "Recorder:max_entries_",
    "next_slot": "Recorder:next_",
    "next_id": "Recorder:id_",
    "epoch": "Recorder:reset_epoch_",
    "groups": "Recorder:pg_name_to_ranks_",
    "entry_size": "sizeof(Entry)",
    "entry_id": "Entry:id_",
    "entry_epoch": "Entry:reset_epoch_",
    "entry_group": "Entry:pg_name_",
    "entry_collective_number": "Entry:collective_seq_id_",
    "entry_p2p_number": "Entry:p2p_seq_id_",
    "entry_name": "Entry:profiling_name_",
    "entry_traceback": "Entry:traceback_",
    "entry_end_event": "Entry:end_",
    "entry_created": "Entry:time_created_",
    "entry_timeout": "Entry:timeout_ms_",
    "entry_p2p": "Entry:isP2P_",
    "entry_completed": "Entry:time_discovered_completed_",
    "entry_input_dims": "Entry:input_dims_",
    "entry_input_dtypes": "Entry:input_dtypes_",
    "entry_output_dims": "Entry:output_dims_",
    "entry_output_dtypes": "Entry:output_dtypes_",
    "entry_sizes": "Entry:sizes_",
    "entry_thread": "Entry:thread_name_",
    "entry_retired": "Entry:retired_",
    "traceback_frames": "Traceback:frames_",
}
# Where the name in Python is not the one in C++, in lower case.
_DTYPES = {
    "Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64",
    "Half": "float16", "Float": "float32", "Double": "float64",
    "ComplexHalf": "complex32", "ComplexFloat": "complex64", "ComplexDouble": "complex128",
}  # fmt: skip


def measure(torch, machine):
    """Return the release in a folder `torch`, its layout, and the names of its dtypes by their numbers."""
    release = re.search(r"__version__ = '([\d.]+)", (torch / "version.py").read_text())[1]
    header = (torch / "include/torch/csrc/distributed/c10d/FlightRecorder.hpp").read_text()
    lines = [_PRELUDE]
    for name, value in FIELDS.items():
        if "epoch" not in name or "reset_epoch_" in header:
            value = f"offsetof({value.replace(':', ', ')})" if ":" in value else value
            lines.append(f"extern const long layout_{name} = {value} + 1;")  # a zero would be written another way
    with tempfile.TemporaryDirectory() as empty:
        for name in _SKIPPED:
            Path(empty, name).parent.mkdir(parents=True, exist_ok=True)
            Path(empty, name).touch()
        options = "-std=c++20", "-w", "-fno-access-control", f"-I{empty}", f"-I{torch}/include", "-S", "-o-", "-xc++"
        assembly = subprocess.check_output(
            [f"{machine}-linux-gnu-g++", *options, "-"], input="\n".join(lines), text=True
        )

    def constants(prefix):
        found = re.findall(rf"^{prefix}_(\w+):\s+\.(?:quad|xword)\s+(\d+)", assembly, re.MULTILINE)
        return {name: int(value) - 1 for name, value in found}

    dtypes = {number: _DTYPES.get(name, name.lower()) for name, number in constants("dtype").items()}
    return release, constants("layout"), [dtypes[number] for number in range(len(dtypes))]


def main():
    table = json.loads(TABLE.read_text()) if TABLE.exists() else {"layouts": [], "dtypes": []}
    layouts = {(each["machine"], release): each for each in table["layouts"] for release in each.pop("releases")}
    for folder, machine in itertools.product(sys.argv[1:], MACHINES):
        release, layout, dtypes = measure(Path(folder), machine)
        layouts[machine, release] = {"machine": machine} | layout
        shorter, table["dtypes"] = sorted([dtypes, table["dtypes"]], key=len)
        if shorter != table["dtypes"][: len(shorter)]:
            sys.exit(f"PyTorch {release} numbers its dtypes anew, and the reader has one list for all.")
    alike = {}
    for machine, release in sorted(layouts, key=lambda key: (*map(int, key[1].split(".")), key[0])):
        alike.setdefault(tuple(layouts[machine, release].items()), []).append(release)
    table["layouts"] = [{"releases": releases, **dict(offsets)} for offsets, releases in alike.items()]
    TABLE.write_text(json.dumps(table, indent=1) + "\n")


if __name__ == "__main__":
    main()
