"""The format on disk: its writer and its reader. See docs/recordings.md."""
