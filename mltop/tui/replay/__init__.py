"""The keys, seek bar and playback of `mltop replay`."""
