"""`mltop capture`. `local` runs it on one machine. Across hosts, `hub` directs each `node`, which sends `chunks`."""
