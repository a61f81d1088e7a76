"""Hides what could be a token, key or password in other programs' text. The manual is docs/reference/secrets.md."""
