"""The cluster screen, which shows many hosts at once."""
