"""The feed of this machine."""
