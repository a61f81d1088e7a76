"""What many snapshots add up to, in memory that does not grow with their number."""
