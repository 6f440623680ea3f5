"""What stands between a Python value and asyncpg's encoder for one PostgreSQL type.

asyncpg's encoders take what they can get: they cut 19.99 to 19, and wrap a huge exponent round to
zero. So every value first meets its type's `Converter`, which gives asyncpg something that it
encodes faithfully, or raises. Most values need nothing, which is seen from their class alone.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import NoneType
from typing import Any, Protocol

import asyncpg


class Context(Protocol):
    """What converters ask of their session, and tell it."""

    converted: bool  # a value was not of its type's own class
    session_zone: Callable[[], str]
    reported: Mapping[str, str]
    json_loads: Callable[[str], Any] | None


@dataclass(frozen=True, slots=True)
class Converter:
    convert: Callable[[Any], Any]  # never gets None
    # Writes what `convert` gave as the server's input text. A user's binary codec has none.
    to_text: Callable[[Any], str] | None
    natural: tuple[type, ...] | None = None  # the classes that fit exactly; None for any
    ready: frozenset[type] = frozenset({NoneType})  # the classes that need no `convert`
    binary: bool = True  # otherwise only its text can be sent
    takes_lists: bool = False  # so in an array of it, a list is an element and not a dimension

    def is_natural(self, kind: type) -> bool:
        return self.natural is None or kind in self.natural or kind is NoneType

    def apply(self, value: Any, context: Context) -> Any:
        kind = type(value)
        if kind in self.ready:
            return value
        if not self.is_natural(kind):
            context.converted = True
        return self.convert(value)

    def as_text(self) -> "Converter":
        """One that gives the server's input text."""
        convert, to_text = self.convert, self.to_text
        if to_text is None:
            raise asyncpg.UnsupportedClientFeatureError(
                "a type with a binary codec from `setup` cannot be written as text, as is needed "
                "here. Give it a codec with format='text'"
            )
        return Converter(lambda value: to_text(convert(value)), str, self.natural)


def taking(
    classes: tuple[type, ...], convert: Callable[[Any], Any], to_text: Callable[[Any], str] = str
) -> Converter:
    """For a type whose own classes asyncpg encodes faithfully."""
    return Converter(convert, to_text, classes, frozenset({NoneType, *classes}))


def expected(what: str, value: object) -> TypeError:
    return TypeError(f"expected {what}, got {type(value).__name__}")


def refusal(place: str, value: object, error: Exception) -> asyncpg.DataError:
    """In the words that asyncpg has for a bad argument."""
    try:
        shown = repr(value)
    except ValueError:  # an int with too many digits
        shown = f"<{type(value).__name__}>"
    shown = shown if len(shown) <= 40 else shown[:40] + "..."
    return asyncpg.DataError(f"invalid input for {place}: {shown} ({error})")
