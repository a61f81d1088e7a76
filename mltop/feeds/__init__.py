"""Feeds, which supply rounds of snapshots: from this machine, the demo, other hosts or a recording."""
