"""What only the snapshots of several hosts show together."""
