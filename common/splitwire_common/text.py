"""Text from outside, made fit to show."""


def printable(text: str) -> str:
    """Keeps file names, labels and a server's words from steering the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text.strip())
