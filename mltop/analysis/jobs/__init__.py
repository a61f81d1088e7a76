"""Groups processes into jobs: ranks, their launchers and their loader workers."""
