"""The entry point of mltop's children. With `-c` or `-m`, Python would import from the working directory."""

import sys

_PR_SET_PDEATHSIG, _SIGKILL = 1, 9

if __name__ == "__main__":
    _, module, root, *path = sys.argv
    # The directory that holds mltop may be a checkout full of other modules, so only the package is taken from it.
    sys.path[:] = [root]
    __import__("mltop")
    sys.path[:] = path
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_SIGKILL))
    __import__(module, fromlist=["main"]).main()
