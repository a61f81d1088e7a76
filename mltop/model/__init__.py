"""Readings, the Snapshot and its JSON. No I/O."""
