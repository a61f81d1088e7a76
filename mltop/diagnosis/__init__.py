"""What is slow or stuck. Each check is a pure function of a snapshot and of the figures before it."""
