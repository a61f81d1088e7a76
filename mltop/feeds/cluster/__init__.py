"""Snapshots of other hosts, each of which runs `mltop node` at the end of a pipe."""
