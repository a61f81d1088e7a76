"""Collectors, each of which reads one data source into readings. All of them block."""
