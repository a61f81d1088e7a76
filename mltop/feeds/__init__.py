"""Async iterators of Snapshots."""
