"""The converters of arrays, ranges and composite types, made from those of their parts."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import asyncpg

from .converter import Context, Converter, Literal, expected, literal
from .plain import fields_of, in_order, is_collection, items_of, to_mapping
from .scalars import quoted

_MOST_DIMENSIONS = 6
_ONE_RANGE = re.compile(
    r"""\s*(?:empty|[\[(](?>"(?>[^"\\]|\\.)*+"|\\.|[^"\\\])])*+[\])])\s*""",
    re.IGNORECASE | re.DOTALL,
)


def _container(
    convert: Callable[[Any], Any],
    to_text: Callable[[Any], str],
    parts: Iterable[Converter],
    *,
    takes_lists: bool = False,
    takes_text: bool = False,
) -> Converter:
    parts = list(parts)
    return Converter(
        convert,
        to_text if all(part.to_text for part in parts) else None,
        binary=all(part.binary for part in parts),
        takes_lists=takes_lists,
        takes_text=takes_text or any(part.takes_text for part in parts),
    )


def _part_text(part: Converter, value: Any, null: str = "") -> str:
    return null if value is None else quoted(part.text_of(value))


def _holds_literal(items: Sequence[Any]) -> bool:
    kinds = set(map(type, items))
    return Literal in kinds or (kinds == {list} and any(map(_holds_literal, items)))


def array_of(element: Converter, delimiter: str, context: Context) -> Converter:
    """Gives a tuple, in which a list is a further dimension. No converter gives a list."""

    def is_dimension(item: object) -> bool:
        is_element = element.takes_lists or isinstance(item, tuple | asyncpg.Record)
        return not is_element and is_collection(item)

    def converted(items: Sequence[Any], lengths: list[int]) -> list[Any]:
        # asyncpg measures only the first of each dimension, and would move the others' elements.
        if len(items) != lengths[0] or (lengths[1:] and not all(map(is_dimension, items))):
            raise ValueError("non-homogeneous array")
        if lengths[1:]:
            return [converted(items_of(item), lengths[1:]) for item in items]
        return element.apply_to_all(list(items), context)

    def convert(value: Any) -> tuple[Any, ...] | Literal:
        if type(value) is list and element.ready.issuperset(map(type, value)):
            return tuple(value)
        if not is_collection(value):
            raise TypeError(
                f"a sized iterable container expected (got type {type(value).__name__!r})"
            )
        first = outermost = items_of(value)
        lengths = [len(first)]
        while len(first) and is_dimension(first[0]):
            first = items_of(first[0])
            lengths.append(len(first))
            if len(lengths) > _MOST_DIMENSIONS:
                raise ValueError(f"an array has at most {_MOST_DIMENSIONS} dimensions")
        items = converted(outermost, lengths)
        if element.takes_text and _holds_literal(items):
            return Literal(to_text(items))
        return tuple(items) if all(lengths) else ()

    def convert_many(values: list[Any]) -> list[Any]:
        if set(map(type, values)) == {list} and element.ready.issuperset(
            map(type, chain.from_iterable(values))
        ):
            return list(map(tuple, values))
        raise TypeError

    def to_text(items: Any) -> str:
        texts = (
            to_text(item) if type(item) is list else _part_text(element, item, "NULL")
            for item in items
        )
        return "{" + delimiter.join(texts) + "}"

    return replace(
        _container(convert, to_text, [element], takes_lists=True), convert_many=convert_many
    )


def range_of(bound: Converter, context: Context) -> Converter:
    def convert(value: Any) -> asyncpg.Range[Any] | Literal:
        if isinstance(value, str):
            return literal(value)
        if isinstance(value, tuple | list):  # asyncpg's short form, with both ends included
            if len(ends := items_of(value)) > 2:
                raise ValueError(f"expected 0, 1 or 2 elements in range (got {len(ends)})")
            lower, upper = [*ends, None, None][:2]
            value = asyncpg.Range(lower, upper, upper_inc=True, empty=not ends)
        elif not isinstance(value, asyncpg.Range):
            raise expected("a list, a tuple, a Range or a str", value)
        lower, upper, lower_inc, upper_inc, empty = fields_of(
            asyncpg.Range, value, "lower", "upper", "lower_inc", "upper_inc", "isempty"
        )
        lower, upper = bound.apply(lower, context), bound.apply(upper, context)
        whole = asyncpg.Range(lower, upper, lower_inc=lower_inc, upper_inc=upper_inc, empty=empty)
        return Literal(to_text(whole)) if Literal in (type(lower), type(upper)) else whole

    def to_text(value: asyncpg.Range[Any]) -> str:
        ends = f"{_part_text(bound, value.lower)},{_part_text(bound, value.upper)}"
        return "empty" if value.isempty else "(["[value.lower_inc] + ends + ")]"[value.upper_inc]

    return _container(convert, to_text, [bound], takes_text=True)


def multirange_of(bound: Converter, context: Context) -> Converter:
    one = range_of(bound, context)

    def convert(value: Any) -> tuple[Any, ...] | Literal:
        if isinstance(value, str):
            return literal(value)
        ranges = tuple(map(one.convert, in_order(value)))
        texts = [item.text for item in ranges if type(item) is Literal]
        # A multirange has no quotes for its ranges, so "" would vanish in it.
        if not all(map(_ONE_RANGE.fullmatch, texts)):
            raise ValueError("each text in a multirange's list must be one range")
        return Literal(to_text(ranges)) if texts else ranges

    def to_text(ranges: tuple[Any, ...]) -> str:
        return "{" + ",".join(map(one.text_of, ranges)) + "}"

    return _container(convert, to_text, [one], takes_lists=True)


def composite_of(name: str, fields: Mapping[str, Converter], context: Context) -> Converter:
    parts = list(fields.values())

    def convert(value: Any) -> tuple[Any, ...] | Literal:
        if isinstance(value, Mapping):
            value = to_mapping(value)
            for key in value.keys() - fields.keys():
                raise ValueError(f"{key!r} is not a valid element of composite type {name}")
            value = [value.get(field) for field in fields]
        items = in_order(value)
        if len(items) > len(parts):  # the server refuses too few
            raise ValueError(f"wrong number of columns: {len(items)}, and {name} has {len(parts)}")
        items = tuple(part.apply(item, context) for part, item in zip(parts, items, strict=False))
        return Literal(to_text(items)) if Literal in map(type, items) else items

    def to_text(items: tuple[Any, ...]) -> str:
        return "(" + ",".join(map(_part_text, parts, items)) + ")"

    return _container(convert, to_text, parts)
