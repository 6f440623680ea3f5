"""Rows for a table's columns: as COPY's data, or as one array for each column."""

import functools
import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import asyncpg

from .._asyncpg import COPY_HEADER, COPY_TRAILER
from .._protocol import Column
from .._steps import Steps
from .codec import Codec
from .containers import array_of
from .converter import Converter, Literal, refusal
from .table_coder import CSTRING, Columns, Row, TableCoder, binary_type
from .text_format import with_texts

_TEXT = 25
_ARRAY_HEADER = struct.Struct("!iiIii")  # dimensions, flags, type, length and first index
_ALL_BINARY = b"\0\1\0\1"  # a Bind's formats: only one, which is binary
_AT_ONCE = 500  # elements of an array
_VALUES_PER_STEP = 100  # of which each may be a long array


class BadRow(Exception):
    """Has the position of the row that was refused, and the error to raise for it."""

    def __init__(self, position: int, error: asyncpg.DataError) -> None:
        self.position, self.error = position, error

    def after(self, earlier_rows: int) -> "BadRow":
        return BadRow(self.position + earlier_rows, self.error)


class _Encoder:
    _coder: TableCoder

    def __init__(self, codec: Codec, columns: Sequence[Column]) -> None:
        self.columns = columns
        self._codec = codec
        self._oids = [column.type_oid for column in columns]
        self._places = [f'column "{column.name}"' for column in columns]
        self.row_types = codec.registry.row_types(self._oids)

    def _types(self, as_text: Iterable[bool]) -> list[tuple[int, Converter]]:
        registry = self._codec.registry
        return [
            (CSTRING, registry.converter(oid).as_text()) if is_text else binary_type(registry, oid)
            for oid, is_text in zip(self._oids, as_text, strict=True)
        ]

    def _encode_alone(self, row: list[Any]) -> object:
        raise NotImplementedError

    def _blame(self, position: int, row: Row) -> None:
        """Raise for the first value that fails by itself. asyncpg does not say which it was."""
        for at, (value, converter) in enumerate(zip(row, self._coder.converters, strict=True)):
            alone: list[Any] = [None] * len(row)
            try:
                alone[at] = converter.apply(value, self._codec)
                self._encode_alone(alone)
            except Exception as error:
                refused = refusal(self._places[at], value, error)
                refused.__cause__ = error
                raise BadRow(position, refused) from None

    def _blame_any(self, rows: list[Row], start: int = 0) -> None:
        """Halves the rows, since trying each by itself would hold up other tasks."""
        if len(rows) == 1:
            return self._blame(start, rows[0])
        half = len(rows) // 2
        try:
            self._encode_all(rows[:half])
        except Exception:
            return self._blame_any(rows[:half], start)
        return self._blame_any(rows[half:], start + half)

    def _encode_all(self, rows: list[Row]) -> bytes:
        raise NotImplementedError

    def encode_list(self, rows: list[Row]) -> bytes:
        try:
            return self._encode_all(rows)
        except Exception:
            self._blame_any(rows)
            raise


class CopyEncoder(_Encoder):
    """In COPY's binary format, or in its text format if a column or a value has only that."""

    def __init__(self, codec: Codec, columns: Sequence[Column]) -> None:
        super().__init__(codec, columns)
        converters = [codec.registry.converter(oid) for oid in self._oids]
        self.binary = self._has_binary = all(converter.binary for converter in converters)
        self.binary_size = 0  # of all that it has given in binary format
        self._coder = codec.for_table(self._types([not self.binary] * len(columns)), self._places)

    @property
    def header(self) -> bytes:
        return COPY_HEADER if self.binary else b""

    @property
    def trailer(self) -> bytes:
        return COPY_TRAILER if self.binary else b""

    def choose_format(self, rows: list[Row]) -> Steps[None]:
        """With all the rows of a COPY, so that its format need not change half-way."""
        self.binary = self._has_binary
        for at in self._coder.takes_text:
            converter, get = self._coder.converters[at], itemgetter(at)
            usual = converter.ready.union(converter.natural or ())
            if usual.issuperset(map(type, map(get, rows))):
                continue
            for position, value in enumerate(map(get, rows)):
                try:
                    if type(converter.apply(value, self._codec)) is Literal:
                        return self._use_text()
                except Exception:
                    self._blame(position, rows[position])
                    raise
                if not (position + 1) % _VALUES_PER_STEP:
                    yield

    def _use_text(self) -> None:
        for place, converter in zip(self._places, self._coder.converters, strict=True):
            if converter.to_text is None:
                raise ValueError(
                    f"text needs COPY's text format, and {place} has only a binary codec from "
                    "`setup`. Give an object in place of the text, or a codec with format='text'"
                )
        self.binary = False

    def encode(self, rows: Iterable[Row]) -> bytes:
        """At a `Literal` the format changes to text, for all rows of this call and of later ones.

        Unless they are in a list, each row is encoded before the next is taken, which may change
        its values. A `BadRow` is then the last that was taken, and its position is 0.
        """
        if isinstance(rows, list):
            return self.encode_list(rows)
        coder = self._coder
        last: Row = ()

        def converted() -> Iterator[Sequence[Any]]:
            nonlocal last
            for row in rows:
                last = row
                classes = tuple(map(type, row))
                _, conversions = coder.plans.get(classes) or coder.plan(classes)
                yield coder.convert(row, conversions) if conversions else row

        def until_text() -> Iterator[Sequence[Any]]:
            for row in remaining:
                taken.append(row)
                for at in coder.takes_text:
                    if type(row[at]) is Literal:
                        return self._use_text()
                yield row

        remaining = converted()
        taken: list[Sequence[Any]] = []
        try:
            if self.binary:
                data = self._write(until_text() if coder.takes_text else remaining)
                if self.binary:
                    self.binary_size += len(data)
                    return data
            return self._write(chain(taken, remaining))
        except Exception:
            if last:
                self._blame(0, last)
            raise

    def _encode_all(self, rows: list[Row]) -> bytes:
        columns = self._coder.convert_columns(rows)
        if self.binary and self._coder.has_literal(columns):
            self._use_text()
        data = self._write(zip(*columns, strict=True) if columns else rows)
        if self.binary:
            self.binary_size += len(data)
        return data

    def _encode_alone(self, row: list[Any]) -> object:
        if Literal in map(type, row):
            self._use_text()
        return self._write([row])

    def _write(self, rows: Iterable[Sequence[Any]]) -> bytes:
        if self.binary:
            return self._codec.protocol.encode_copy(self._coder.state, rows)
        converters = self._coder.converters
        return b"".join("\t".join(map(_field, converters, row)).encode() + b"\n" for row in rows)


class ArraysEncoder(_Encoder):
    """As a Bind's formats and values: an array for each column, which `unnest` takes apart."""

    def __init__(self, codec: Codec, columns: Sequence[Column], key: Sequence[int]) -> None:
        """Of rows that are equal at the positions in `key`, only the last is encoded."""
        super().__init__(codec, columns)
        registry, self._key = codec.registry, key
        converters = [registry.converter(oid) for oid in self._oids]
        # PostgreSQL has no array of arrays, so a column of arrays travels as text too.
        self.as_text = [
            not converter.binary or registry.is_array(oid)
            for oid, converter in zip(self._oids, converters, strict=True)
        ]
        self._coder = coder = codec.for_table(self._types(self.as_text), self._places)
        state_for = functools.cache(lambda oid: coder.state_for([oid] * _AT_ONCE))
        self._elements = [  # for each array, its elements' type and asyncpg's codecs for them
            (_TEXT if is_text else oid, state_for(encoded_as))
            for oid, encoded_as, is_text in zip(self._oids, coder.oids, self.as_text, strict=True)
        ]

    def encode_each(self, rows: list[Row]) -> list[bytes]:
        """The arguments of a Bind for each row, with no arrays."""
        coder, head = self._coder, _ALL_BINARY + len(self.columns).to_bytes(2)
        try:
            columns = coder.convert_columns(rows)
            if not rows or coder.has_literal(columns):
                return [self._write_row(list(row)) for row in zip(*columns, strict=True)]
            return [head + values for values in coder.encode_each(columns)]
        except Exception:
            self._blame_any(rows)
            raise

    def _write_row(self, row: list[Any]) -> bytes:
        texts = self._coder.take_literals(row)
        data = _ALL_BINARY + self._codec.protocol.encode_copy(self._coder.state, [row])
        return with_texts(data, texts) if texts else data

    def _encode_all(self, rows: list[Row]) -> bytes:
        columns = self._coder.convert_columns(rows)
        data = self._write(columns)  # so that a bad value is refused also in a row that is dropped
        if self._key and (kept := self._last_of_each(columns)) is not None:
            return self._write([list(map(values.__getitem__, kept)) for values in columns])
        return data

    def _write(self, columns: Columns) -> bytes:
        """asyncpg's array encoder spends four times as long on an element as its COPY encoder.

        The fields of a COPY's row are laid out as an array's elements are, so we use that.
        """
        texts = {
            at: array_of(self._coder.converters[at], ",", self._codec).text_of(columns[at])
            for at in self._coder.takes_text
            if Literal in map(type, columns[at])
        }
        arguments = [_ALL_BINARY, len(columns).to_bytes(2)]
        for at, (element, state) in enumerate(self._elements):
            values = () if at in texts else columns[at]
            pieces = [_ARRAY_HEADER.pack(1, 0, element, len(values), 1)]
            for start in range(0, len(values), _AT_ONCE):
                some = values[start : start + _AT_ONCE]
                padding = _AT_ONCE - len(some)
                data = self._codec.protocol.encode_copy(state, [[*some, *[None] * padding]])
                pieces.append(data[2 : len(data) - 4 * padding])
            arguments += [sum(map(len, pieces)).to_bytes(4), *pieces]
        data = b"".join(arguments)
        return with_texts(data, texts) if texts else data

    def _last_of_each(self, columns: Columns) -> list[int] | None:
        """The positions of the rows to keep, unless that is all of them."""
        parts = [columns[at] for at in self._key]
        try:
            if any(len(set(values)) == len(values) for values in parts):
                return None
            keys = list(zip(*parts, strict=True))
            last = dict(zip(keys, range(len(keys)), strict=True))
        except TypeError:  # they cannot be hashed, so the server has to tell
            return None
        if len(last) == len(keys):
            return None
        return [at for at, key in enumerate(keys) if last[key] == at or None in key]

    def _encode_alone(self, row: list[Any]) -> object:
        return self._write([[value] for value in row])


def _field(converter: Converter, value: Any) -> str:
    if value is None:
        return "\\N"
    text = converter.text_of(value)
    return text.replace("\\", "\\\\").replace("\t", "\\t").replace("\n", "\\n").replace("\r", "\\r")
