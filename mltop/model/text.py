"""Foreign text: names, arguments and frames that other programs chose."""


def valid(text: str) -> str:
    """Replaces the bytes that the operating system passed on undecoded, which JSON cannot hold."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def printable(text: str) -> str:
    """Text that a terminal shows rather than obeys. Everything drawn passes through here."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else " " if char.isspace() else "\ufffd" for char in text)
