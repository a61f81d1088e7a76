"""A run as a web page: the report, and the live page."""
