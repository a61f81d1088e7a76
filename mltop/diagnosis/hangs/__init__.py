"""Finds the collective at which a job hangs, and the rank at fault, from each rank's last collectives.

1. `report.py` packs a host's ranks' last calls, so that they can travel to the hub.
2. `ranks.py` unpacks them, and `waits.py` finds each collective that some rank waits in, and for whom.
3. `roots.py` follows those waits to the fault, and `blame.py` decides which side of a disagreement is the odd one.
4. `words.py`, `advice.py` and `columns.py` describe it.
"""
