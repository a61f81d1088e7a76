"""A round of many hosts as tables."""
