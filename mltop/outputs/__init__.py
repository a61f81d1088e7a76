"""Snapshots into text, tables and other formats."""
