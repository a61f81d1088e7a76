"""The web server of `mltop serve`."""
