"""A comment at the end of a statement, as sqlcommenter adds. It may differ on every call."""

from collections import deque

from .lexer import tokens


def before_comment(sql: str) -> str | None:
    """All before what looks like a last comment of one line, which a semicolon may follow.

    It does not read what comes before. So the rest is a comment only if the result `is_closed`.
    """
    text = sql.rstrip(" \t\r\n;")
    if text.endswith("*/"):
        start = text.rfind("/*")
        if text.find("*/", start + 2) != len(text) - 2:
            return None
    else:
        start = text.rfind("--")
    return text[:start] if start > 0 and text[start:].isprintable() else None


def is_closed(sql: str, standard_strings: bool) -> bool:
    """Whether a comment could start at its end, which is in no string, quoted name or comment."""
    (last,) = deque(tokens(sql + "--", standard_strings), maxlen=1)
    return last == ("comment", len(sql), len(sql) + 2)
