"""Users' text on a terminal. This needs none of the extras, so that any error can be printed with it."""


def printable(text: object) -> str:
    """With control characters, and bytes that were not text, written as escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))
