"""Derives NCCL's transport, the time in collectives, and lagging ranks from readings of NCCL."""
