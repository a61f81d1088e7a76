"""The child's entry point, run as a script: with `-c` or `-m`, Python would import from the working directory."""

import sys

if __name__ == "__main__":
    _, root, *path = sys.argv
    # The directory that holds mltop may be a checkout full of other modules, so only the package is taken from it.
    sys.path[:] = [root]
    __import__("mltop")
    sys.path[:] = path

    from mltop.collectors.nvml.child import main

    main()
