"""One source each, read into readings. Blocking code."""
