"""Turns a profiler's spans into op times, device time and the roofline."""
