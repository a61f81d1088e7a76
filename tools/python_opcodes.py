"""Generates the table of each CPython's instructions, from its own `dis` module.

python -m tools.python_opcodes python3.9 python3.10 python3.11 python3.12 python3.13 python3.14
"""

import json
import subprocess
import sys
from pathlib import Path

TABLE = Path(__file__).parents[1] / "mltop/collectors/interpreter/opcodes.json"

# A specialized or instrumented instruction gets the name of its plain form. The others of that kind hide theirs.
_QUESTION = """
import dis, json, sys
caches, table = getattr(dis, "_inline_cache_entries", {}), [""] * 256
for name, number in getattr(dis, "_all_opmap", dis.opmap).items():
    name = getattr(dis, "deoptmap", {}).get(name, name).removeprefix("INSTRUMENTED_")
    if number < 256 and name in dis.opmap and name != "ENTER_EXECUTOR":
        count = caches.get(name, 0) if isinstance(caches, dict) else caches[dis.opmap[name]]
        table[number] = name + "+" * count
print(json.dumps([f"3.{sys.version_info[1]}", ",".join(table)]))
"""


def measure(python):
    """Return an interpreter's version, and its instructions by number. Each has a + for each cache entry after it."""
    return tuple(json.loads(subprocess.check_output([python, "-c", _QUESTION])))


if __name__ == "__main__":
    TABLE.write_text(json.dumps(dict(map(measure, sys.argv[1:])), indent=1) + "\n")
