"""Template strings, from Python 3.14: their values become parameters. No I/O."""

import functools
import re
import sys
from collections.abc import Hashable, Iterator, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, Never, TypeAlias
from uuid import UUID

from .lexer import LONGEST_NAME, quote_name, tokens
from .repeats import first_uses

if sys.version_info >= (3, 14):
    from string.templatelib import Template
else:

    class Template:
        """No value is of this class before Python 3.14."""

        def __iter__(self) -> Iterator[Never]:
            return iter(())


Sql: TypeAlias = str | Template

_LONGEST_REMEMBERED = 1024
_COMPARES_EXPRESSIONS = re.compile(r"\b(?:group|distinct)\b", re.IGNORECASE)


def resolve(sql: Sql, args: Sequence[Any] = ()) -> tuple[str, Sequence[Any]]:
    """The text and the arguments to send. Anything but a template passes as it is."""
    if not isinstance(sql, Template):
        return sql, args
    parts: list[str] = []
    values: list[Any] = []
    expressions: list[str] = []  # the Python source of each value
    places: list[tuple[str, int, int]] = []  # the token that each interpolation must be
    length = 0
    for kind, piece in _flatten(sql):
        if kind == "parameter":
            values.append(piece.value)
            expressions.append(piece.expression.strip())
            piece = f"${len(values)}"
        if kind != "text":
            places.append((kind, length, length + len(piece)))
        parts.append(piece)
        length += len(piece)
    text = "".join(parts)
    (_check_once if length <= _LONGEST_REMEMBERED else _check)(text, tuple(places))
    if values and args:
        raise TypeError("a template that has values takes no other arguments")
    if len(set(expressions)) < len(expressions) and _COMPARES_EXPRESSIONS.search(text):
        variables = _variables(expressions, values)
        join = _join_once if length <= _LONGEST_REMEMBERED else _join
        text, kept = join(text, tuple(places), variables)
        values = [values[index] for index in kept]
    return text, values or args


def _variables(expressions: list[str], values: list[Any]) -> tuple[int, ...]:
    """A number for each value, which is the same where both its source and the value are."""
    last = dict(zip(expressions, values, strict=True))
    pairs = list(zip(expressions, values, strict=True))
    varying = {expression for expression, value in pairs if value is not last[expression]}
    keys = ((one, _identity(value) if one in varying else None) for one, value in pairs)
    numbers: dict[Hashable, int] = {}
    return tuple(numbers.setdefault(key, len(numbers)) for key in keys)


def _identity(value: Any) -> Hashable:
    """`{unit.lower()}` gives a new object each time. Being equal is not enough: 1.0 is not 1.00."""
    kind: Any = type(value)
    if kind in (str, bytes, int):
        return kind, value
    if kind in (list, tuple):
        return kind, *map(_identity, value)
    if kind in (float, Decimal, date, time, datetime, timedelta, UUID):
        return kind, repr(value)
    return id(value)


def _join(
    text: str, places: tuple[tuple[str, int, int], ...], variables: tuple[int, ...]
) -> tuple[str, tuple[int, ...]]:
    """The text with one parameter for uses that must be one, and the indexes of those kept."""
    spans = [(start, end) for kind, start, end in places if kind == "parameter"]
    numbers: dict[int, int] = {}
    parts, done = [], 0
    for (start, end), first in zip(spans, first_uses(text, variables), strict=True):
        parts.append(f"{text[done:start]}${numbers.setdefault(first, len(numbers) + 1)}")
        done = end
    return "".join(parts) + text[done:], tuple(numbers)


def _flatten(template: Template) -> Iterator[tuple[str, Any]]:
    pending: list[Iterator[Any]] = [iter(template)]  # not recursive: a loop may nest them deeply
    while pending:
        part = next(pending[-1], None)
        if part is None:
            pending.pop()
        elif isinstance(part, str):
            yield "text", part
        elif part.conversion or part.format_spec not in ("", "i"):
            raise ValueError(
                f"{{{part.expression}}} has a conversion or a format; in SQL the only one is :i, "
                "for an identifier"
            )
        elif part.format_spec:
            name = quote_name(part.value)
            if len(part.value.encode()) > LONGEST_NAME:
                raise ValueError(f"{{{part.expression}:i}} is longer than {LONGEST_NAME} bytes")
            yield "name", name
        elif isinstance(part.value, Template):
            pending.append(iter(part.value))
        else:
            yield "parameter", part


def _check(text: str, places: tuple[tuple[str, int, int], ...]) -> None:
    """Inside a string or a comment, a name could end it, and the rest would be SQL."""
    found = set(tokens(text))
    names = {place for place in places if place[0] == "name"}
    # Where a string ends can depend on standard_conforming_strings.
    either_way = "\\" not in text or names <= set(tokens(text, standard_strings=False))
    if not (found.issuperset(places) and either_way):
        raise ValueError(
            "a template's {...} must stand by itself, not inside quotes, a comment or a word: "
            "for LIKE, write '%' || {text} || '%'"
        )
    values = len(places) - len(names)
    if values and sum(kind == "parameter" for kind, _, _ in found) != values:
        raise ValueError("a template that has values cannot also have parameters such as $1")


_check_once = functools.lru_cache(maxsize=256)(_check)
_join_once = functools.lru_cache(maxsize=256)(_join)
