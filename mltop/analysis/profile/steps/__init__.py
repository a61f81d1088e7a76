"""Estimates the step time from timed stacks, for a job whose counter cannot be read. See docs/reference/steps.md.

loop.py finds the loop around the model and cuts it into two halves. segments.py times the changes between them.
tracker.py keeps the stacks, and decides whether they support an estimate.
"""
