"""Outside text, made safe for a terminal."""


def printable(text: str) -> str:
    """Control characters are shown, never obeyed."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
