"""What the app has only in a replay."""
