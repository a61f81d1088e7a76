"""Hides what could be a token, key or password in other programs' text. The manual is docs/reference/secrets.md."""

from mltop.model.secrets.commands import mask_command
from mltop.model.secrets.named import MASK, is_secret, mask_named
from mltop.model.secrets.source import mask_source, mask_source_lines
from mltop.model.secrets.text import mask_text, mask_variable

__all__ = [
    "MASK",
    "is_secret",
    "mask_command",
    "mask_named",
    "mask_source",
    "mask_source_lines",
    "mask_text",
    "mask_variable",
]
