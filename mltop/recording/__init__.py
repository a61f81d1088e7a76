"""The format on disk: its writer and its reader. See docs/reference/recordings.md."""
