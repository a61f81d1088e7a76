"""Joins GPU readings with the processes that use them."""
