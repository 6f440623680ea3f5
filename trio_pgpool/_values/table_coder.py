"""Converts many rows at once, a column at a time: for `executemany`, COPY and lanes."""

import functools
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import repeat
from operator import iadd
from typing import Any, TypeAlias

from .._asyncpg import Protocol
from .._protocol import Column
from .coder import Coder
from .converter import Context, Converter, Literal
from .registry import TypeRegistry
from .times import EPOCH, TIMESTAMPTZ, microseconds_since

Row: TypeAlias = tuple[Any, ...]
Columns: TypeAlias = list[list[Any]]

INT8 = 20
CSTRING = 2275  # encoded as `text` is, which may have a codec of the user's
_MARK = secrets.token_hex(6)
_ENCODED_MARK = len(_MARK).to_bytes(4) + _MARK.encode()


class TableCoder(Coder):
    """Its `state` is for `Protocol.encode_copy`, whose rows are laid out as a Bind's values are."""

    def __init__(
        self,
        protocol: Protocol,
        context: Context,
        types: Sequence[tuple[int, Converter]],
        places: list[str],
    ) -> None:
        self._protocol, self._context = protocol, context
        self.oids = [oid for oid, _ in types]
        super().__init__(self.state_for(self.oids), [one for _, one in types], places)

    def state_for(self, oids: Iterable[int]) -> Any:
        return self._protocol.statement([], [Column("", oid) for oid in oids])

    def convert_columns(self, rows: Sequence[Row]) -> Columns:
        """Each row must have a value for each column."""
        values, width = functools.reduce(iadd, rows, list[Any]()), len(self.converters)
        return [
            converter.apply_to_all(values[at::width], self._context)
            for at, converter in enumerate(self.converters)
        ]

    def has_literal(self, columns: Columns) -> bool:
        return any(Literal in map(type, columns[at]) for at in self.takes_text)

    def encode_each(self, columns: Columns) -> list[bytes]:
        """The values of each row, of which there is at least one. No value may be a `Literal`.

        A call into asyncpg costs more than a row does. So all go in one call, each with a last
        field that marks its end.
        """
        count = len(columns[0])
        data = self._protocol.encode_copy(self._marked_state, zip(*columns, repeat(_MARK)))
        head = (len(columns) + 1).to_bytes(2)
        rows = (data + head).split(_ENCODED_MARK + head)[:-1]
        if len(rows) != count:  # a value holds the mark
            encode = self._protocol.encode_copy
            return [encode(self.state, [row])[2:] for row in zip(*columns, strict=True)]
        rows[0] = rows[0][2:]
        return rows

    @functools.cached_property
    def _marked_state(self) -> Any:
        return self.state_for([*self.oids, CSTRING])


def binary_type(registry: TypeRegistry, oid: int) -> tuple[int, Converter]:
    """The type to tell asyncpg, and its converter.

    On the wire a `timestamptz` is a count of microseconds, which is quicker to encode as such.
    """
    converter = registry.converter(oid)
    if oid != TIMESTAMPTZ or not registry.custom.isdisjoint({TIMESTAMPTZ, INT8}):
        return oid, converter

    def convert(value: Any) -> Any:
        parts = converter.convert(value)
        return parts if type(parts) is Literal else parts[0]

    return INT8, replace(
        converter,
        convert=convert,
        convert_many=functools.partial(microseconds_since, EPOCH),
        to_text=lambda count: converter.text_of((count,)),
    )
