"""Real jobs with one planted fault each, and healthy ones that resemble them, for judging `mltop why`."""
