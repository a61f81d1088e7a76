"""What follows from readings of NCCL: its transport, the time in collectives, and ranks that stay behind."""
