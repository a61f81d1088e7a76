"""A capture, for people."""
