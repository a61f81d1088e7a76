"""Captures with the job's own profiler: of this machine's processes, and through a hub of other hosts'."""
