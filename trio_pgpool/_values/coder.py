"""Converts the arguments of one statement, or the values of one row."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from .converter import Converter, Literal, refusal

_MOST_PLANS = 64

# The positions of the values that need converting, each with its function.
Conversions: TypeAlias = tuple[tuple[int, Callable[[Any], Any]], ...]
# For values of certain classes: whether one is not of its type's own class, and what they need.
Plan: TypeAlias = tuple[bool, Conversions]


class Coder:
    """It holds all that it needs, and so outlives the types that a session forgets."""

    __slots__ = ("converters", "places", "plans", "state", "takes_text")

    def __init__(self, state: Any, converters: list[Converter], places: list[str]) -> None:
        self.state = state  # asyncpg's PreparedStatementState, with its codecs
        self.converters = converters
        self.places = places  # what an error calls each value
        self.takes_text = [at for at, one in enumerate(converters) if one.takes_text]
        self.plans: dict[tuple[type, ...], Plan] = {}

    def plan(self, classes: tuple[type, ...]) -> Plan:
        """For classes that are not yet in `plans`."""
        if len(classes) != len(self.converters):
            return False, ()  # asyncpg says how many are missing
        pairs = list(zip(self.converters, classes, strict=True))
        plan = (
            not all(converter.is_natural(kind) for converter, kind in pairs),
            tuple(
                (at, one.convert) for at, (one, kind) in enumerate(pairs) if kind not in one.ready
            ),
        )
        if len(self.plans) >= _MOST_PLANS:
            self.plans.clear()
        self.plans[classes] = plan
        return plan

    def convert(self, values: Sequence[Any], conversions: Conversions) -> list[Any]:
        converted = list(values)
        for at, convert in conversions:
            try:
                converted[at] = convert(converted[at])
            except Exception as error:
                raise refusal(self.places[at], converted[at], error) from error
        return converted

    def take_literals(self, converted: list[Any]) -> dict[int, str]:
        """Their texts, by position. Each leaves None in its place."""
        texts = {}
        for at in self.takes_text:
            if type(converted[at]) is Literal:
                texts[at], converted[at] = converted[at].text, None
        return texts
