"""What stands between a Python value and asyncpg's encoder for one PostgreSQL type.

asyncpg's encoders take what they can get: they cut 19.99 to 19, and wrap a huge exponent round to
zero. So every value first meets its type's `Converter`, which gives asyncpg something that it
encodes faithfully, or raises. Most values need nothing, which is seen from their class alone.

Text for a date, a time or a range is the server's to parse. Its converter gives a `Literal`, as do
those of the containers around it, and whoever gets one must send it in text format.
"""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import countOf
from types import NoneType
from typing import Any, Protocol

import asyncpg


class Context(Protocol):
    """What converters ask of their session, and tell it."""

    reported: Mapping[str, str]
    json_loads: Callable[[str], Any] | None

    def session_zone(self) -> str:
        """The TimeZone under which the next statement will run."""

    def note_conversion(self) -> None:
        """A value was not of its type's own class."""

    def take_conversion(self) -> bool:
        """Whether that was noted since the last call."""


@dataclass(frozen=True, slots=True)
class Literal:
    """A whole value, as the server's input text."""

    text: str


@dataclass(frozen=True, slots=True)
class Converter:
    convert: Callable[[Any], Any]  # never gets None
    # Writes what `convert` gave as the server's input text. A user's binary codec has none.
    to_text: Callable[[Any], str] | None
    natural: tuple[type, ...] | None = None  # the classes that fit exactly; None for any
    ready: frozenset[type] = frozenset({NoneType})  # the classes that need no `convert`
    binary: bool = True  # otherwise only its text can be sent
    takes_lists: bool = False  # so in an array of it, a list is an element and not a dimension
    takes_text: bool = False  # so `convert` may give a Literal
    # A quicker `convert` for many values, all natural and none NULL. If it raises TypeError or
    # ValueError, they are converted one by one.
    convert_many: Callable[[list[Any]], list[Any]] | None = None

    def is_natural(self, kind: type) -> bool:
        return self.natural is None or kind in self.natural or kind is NoneType

    def apply(self, value: Any, context: Context) -> Any:
        kind = type(value)
        if kind in self.ready:
            return value
        if not self.is_natural(kind):
            context.note_conversion()
        return self.convert(value)

    def apply_to_all(self, values: list[Any], context: Context) -> list[Any]:
        """The usual values need no line of Python each. It may give the list itself."""
        kinds = {type(values[0])} if values else set()
        if values and countOf(map(type, values), type(values[0])) != len(values):
            kinds = set(map(type, values))
        ready, convert = self.ready, self.convert
        if kinds <= ready:
            return values
        if not all(map(self.is_natural, kinds - ready)):
            context.note_conversion()
        elif self.convert_many is not None and NoneType not in kinds:
            with contextlib.suppress(TypeError, ValueError):
                return self.convert_many(values)
        return [value if type(value) in ready else convert(value) for value in values]

    def text_of(self, converted: Any) -> str:
        """The server's input text for what `convert` gave."""
        if type(converted) is Literal:
            return converted.text
        if self.to_text is None:
            raise _no_text()
        return self.to_text(converted)

    def as_text(self) -> "Converter":
        """One that gives the server's input text."""
        if self.to_text is None:
            raise _no_text()
        convert, text_of = self.convert, self.text_of
        return Converter(lambda value: text_of(convert(value)), str, self.natural)


def _no_text() -> Exception:
    return asyncpg.UnsupportedClientFeatureError(
        "a type with a binary codec from `setup` cannot be written as text, as is needed "
        "here. Give it a codec with format='text'"
    )


def literal(value: str) -> Literal:
    text = str.__str__(value)
    if b"\0" in text.encode():  # which also refuses a lone surrogate
        raise ValueError("text cannot hold a NUL character")
    return Literal(text)


def taking(
    classes: tuple[type, ...], convert: Callable[[Any], Any], to_text: Callable[[Any], str] = str
) -> Converter:
    """For a type whose own classes asyncpg encodes faithfully."""
    return Converter(convert, to_text, classes, frozenset({NoneType, *classes}))


def expected(what: str, value: object) -> TypeError:
    name = type(value).__name__
    if name in ("NaTType", "datetime64", "timedelta64", "NAType") and str(value) in ("NaT", "<NA>"):
        return TypeError(f"{value} marks a missing value. Give None for NULL")
    return TypeError(f"expected {what}, got {name}")


def refusal(place: str, value: object, error: Exception) -> asyncpg.DataError:
    """In the words that asyncpg has for a bad argument."""
    try:
        shown = repr(value[:50] if type(value) in (str, bytes, list, tuple) else value)  # type: ignore[index]
    except ValueError:  # an int with too many digits
        shown = f"<{type(value).__name__}>"
    shown = shown if len(shown) <= 40 else shown[:40] + "..."
    return asyncpg.DataError(f"invalid input for {place}: {shown} ({error})")
