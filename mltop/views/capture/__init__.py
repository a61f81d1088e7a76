"""The tables, figures and sentences of a capture."""
