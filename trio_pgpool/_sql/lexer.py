"""Cuts SQL into tokens the way PostgreSQL does, and quotes names."""

import functools
import re
from collections.abc import Iterator, Sequence
from string import ascii_letters, digits

from .._steps import ITEMS_PER_STEP, Steps


def _letter_or(others: str) -> str:
    """All beyond ASCII is a letter. A class that lists those takes milliseconds to compile."""
    allowed = ascii_letters + "_" + others
    return f"[^{re.escape(''.join(one for one in map(chr, range(128)) if one not in allowed))}]"


_LETTER = _letter_or("")
# The repeats are possessive, or the matcher would keep state for each escape in a long literal.
_PLAIN_STRING = r"'[^']*+(?>''[^']*+)*+'?"
# Two literals with a line break between them are one, and the second keeps the first's escapes.
_CONTINUATION = r"'[ \t\f\v]*(?:--[^\n\r]*)?[\n\r](?>[ \t\n\r\f\v]|--[^\n\r]*+[\n\r])*+'"
_ESCAPE_STRING = rf"'[^'\\]*+(?>(?:\\.|''|{_CONTINUATION})[^'\\]*+)*+'?"
_DOLLARS = rf"\$(?:{_LETTER}{_letter_or(digits)}*)?\$"
_LONGEST_GAP = 200
# A character that starts no token.
_PLAIN_GAP = r"[\x00-\x20!\#%&*+,:<=>?@\[\\\]^`{|}~\x7f]"
_GAP = rf"""{_PLAIN_GAP}|-(?!-)|/(?!\*)|\.(?![0-9])|(?!{_DOLLARS})\$(?![0-9])"""


@functools.cache
def _pattern(standard_strings: bool) -> re.Pattern[str]:
    string = _PLAIN_STRING if standard_strings else _ESCAPE_STRING
    return re.compile(
        rf"""
        (?>{_GAP}){{0,{_LONGEST_GAP}}}+
        (?: (?P<comment>--[^\n\r]*|/\*)
          | (?P<string>[eE]{_ESCAPE_STRING}|{string})
          | (?P<word>{_LETTER}{_letter_or(digits + "$")}*)
          | (?P<name>"[^"]*+(?>""[^"]*+)*+"?)
          | (?P<parameter>\$[0-9]+)
          | (?P<dollars>{_DOLLARS})
          | (?P<number>0[xXoObB][0-9a-fA-F_]+|\.?[0-9][0-9_.]*(?:[eE][+-]?[0-9]+)?)
          | (?P<mark>[;()])
        )?
        """,
        re.VERBOSE | re.DOTALL,
    )


_COMMENT_EDGE = re.compile(r"/\*|\*/")


def tokens(sql: str, standard_strings: bool = True) -> Iterator[tuple[str, int, int]]:
    """The kind, start and end of each token but operators and white space.

    The kinds are comment, string, word, name (quoted), parameter, number and mark (one of `;()`).
    `standard_strings` is the session's `standard_conforming_strings`. Only a single literal can
    take long to find: a long comment comes in pieces, and a long gap holds empty comments.
    """
    match_at = _pattern(standard_strings).match
    end = 0
    while (match := match_at(sql, end)) and end < len(sql):
        if (kind := match.lastgroup) is None:
            end = match.end()
            if end < len(sql):
                yield "comment", end, end
            continue
        start, end = match.span(kind)
        if kind == "dollars":
            closing = sql.find(match[kind], end)
            kind, end = "string", len(sql) if closing < 0 else closing + len(match[kind])
        elif kind == "comment" and match[kind] == "/*":
            depth = 1
            for edge in _COMMENT_EDGE.finditer(sql, end):
                depth += 1 if edge[0] == "/*" else -1
                if not depth:
                    break
                if edge.end() - start > _LONGEST_GAP:
                    yield kind, start, edge.end()
                    start = edge.end()
            end = len(sql) if depth else edge.end()
        yield kind, start, end


def as_subquery(statement: str, literals: Sequence[str], standard_strings: bool) -> Steps[str]:
    """One statement, fit to stand inside another: a literal for each `$n`, and no semicolon."""
    parts, done = [], 0
    for count, (kind, start, end) in enumerate(tokens(statement, standard_strings), 1):
        if kind == "parameter" and literals:
            parts += [statement[done:start], literals[int(statement[start + 1 : end]) - 1]]
            done = end
        elif kind == "mark" and statement[start] == ";":
            parts += [statement[done:start], " "]
            done = end
        if not count % ITEMS_PER_STEP:
            yield
    return "".join(parts) + statement[done:]


LONGEST_NAME = 63  # bytes; the server cuts a longer one short, perhaps to another's name


def quote_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a table, column or channel name must be a str, not {type(name).__name__}")
    if not name or "\0" in name:
        raise ValueError(f"{name!r} is not a name: it is empty or holds a NUL character")
    return '"' + name.replace('"', '""') + '"'


def quote_names(names: Sequence[str]) -> str:
    if isinstance(names, str):
        raise TypeError(f"expected a list of column names, not the string {names!r}")
    if isinstance(names, set | frozenset):
        raise TypeError("expected a list of column names, not a set, which has no order")
    return ", ".join(map(quote_name, names))


def quote_table(table: str, schema: str | None) -> str:
    return f"{quote_name(schema)}.{quote_name(table)}" if schema else quote_name(table)


def quote_text(text: str) -> str:
    """A literal that means the same whatever `standard_conforming_strings` is."""
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"
