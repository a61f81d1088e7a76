"""The kit's cases. Each is a function that takes a `Stage` and yields checks. `table.py` lists them."""
