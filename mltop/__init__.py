"""A terminal monitor for ML jobs. `__version__` is the only public Python name."""

__version__ = "0.2.0"
