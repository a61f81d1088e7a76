"""What the app has only with many hosts."""
