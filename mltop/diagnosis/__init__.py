"""Turns snapshots of any number of hosts into findings. `engine.py` has the overview, and `checks/` a file a kind."""
