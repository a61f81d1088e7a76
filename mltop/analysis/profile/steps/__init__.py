"""Estimates the step time from timed stacks and from loop counters. The manual is docs/reference/steps.md.

loop.py finds the training loop and cuts it into two halves. segments.py times the changes between them or, where
samples are too few, periodogram.py finds their period. tracker.py weighs the result against counters.py.
"""
