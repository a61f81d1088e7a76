"""Passes for an ML process without the cost of importing a framework, and runs each line of its input as Python."""

import mmap
import sys

kept = []


def load_framework():
    with open(sys.argv[1], "rb") as library:
        kept.append(mmap.mmap(library.fileno(), 0, access=mmap.ACCESS_READ))


if __name__ == "__main__":
    if "--later" not in sys.argv:
        load_framework()
    print(flush=True)
    for line in sys.stdin:
        exec(line)
        print(flush=True)
