"""A simulated node. It enters as readings, and goes through the same analysis as a real one."""
