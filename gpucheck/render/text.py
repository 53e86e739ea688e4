"""Outside text, made safe for a terminal."""


def printable(text: str) -> str:
    """Write control characters as escapes, so that a terminal does not act on them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
