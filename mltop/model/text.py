"""Foreign text: names, arguments and frames that other programs chose."""


def valid(text: str) -> str:
    """Replace the bytes that the operating system passed on undecoded, which JSON cannot hold."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def printable(text: str) -> str:
    """Return the text without anything that a terminal would obey. Everything drawn passes through here."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else " " if char.isspace() else "\ufffd" for char in text)
