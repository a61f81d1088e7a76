"""Step time, estimated from timed stacks and from loop counters. The manual is docs/reference/steps.md."""
