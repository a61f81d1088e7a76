"""The TCP connections of each process."""
