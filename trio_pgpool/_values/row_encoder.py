"""Rows for a table's columns: as COPY's data, or as one array for each column."""

import functools
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import chain, repeat
from operator import countOf, floordiv, itemgetter, sub
from typing import Any

import asyncpg

from .._asyncpg import COPY_HEADER, COPY_TRAILER
from .._protocol import Column
from .._steps import Steps
from .codec import Codec, Row
from .coder import Coder
from .containers import array_of
from .converter import Converter, Literal, refusal
from .text_format import with_texts
from .times import EPOCH, MICROSECOND, TIMESTAMPTZ

_INT8, _TEXT = 20, 25
_CSTRING = 2275  # encoded as `text` is, which may have a codec of the user's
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
    _coder: Coder
    _counted: Sequence[int] = ()  # the `timestamptz` columns that are encoded as plain integers

    def __init__(self, codec: Codec, columns: Sequence[Column]) -> None:
        self.columns = columns
        self._codec = codec
        self._oids = [column.type_oid for column in columns]
        self._places = [f'column "{column.name}"' for column in columns]
        self.row_types = codec.registry.row_types(self._oids)

    def _count_timestamps(self, converters: list[Converter]) -> list[int]:
        """On the wire one is a count of microseconds, which is quicker to encode as such.

        Changes the converters, and gives the types to tell asyncpg.
        """
        oids = list(self._oids)
        if self._codec.registry.custom.isdisjoint({TIMESTAMPTZ, _INT8}):
            self._counted = [at for at, oid in enumerate(oids) if oid == TIMESTAMPTZ]
        for at in self._counted:
            oids[at], converters[at] = _INT8, _as_integer(converters[at])
        return oids

    def _converted_columns(self, rows: list[Row]) -> list[Sequence[Any]]:
        """A column at a time, the usual values need no line of Python each."""
        columns: list[Sequence[Any]] = []
        for at, converter in enumerate(self._coder.converters if rows else ()):
            columns.append(values := list(map(itemgetter(at), rows)))
            first = type(values[0])
            alike = countOf(map(type, values), first) == len(values)
            if alike and first is datetime and at in self._counted:
                try:
                    since = map(sub, values, repeat(EPOCH))
                    columns[at] = list(map(floordiv, since, repeat(MICROSECOND)))
                    continue
                except TypeError:  # one is naive
                    pass
            ready, convert = converter.ready, converter.convert
            if not (alike and first in ready):
                columns[at] = [one if type(one) in ready else convert(one) for one in values]
        return columns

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
        self.binary_size = 0  # of all that `encode` has given in binary format
        state = None
        if self.binary:
            state = codec.state_for_rows(self._count_timestamps(converters))
        else:
            converters = [converter.as_text() for converter in converters]
        self._coder = Coder(state, converters, self._places)

    @property
    def header(self) -> bytes:
        return COPY_HEADER if self.binary else b""

    @property
    def trailer(self) -> bytes:
        return COPY_TRAILER if self.binary else b""

    def choose_format(self, rows: list[Row]) -> Steps[None]:
        """Call this before `encode_list`, with all the rows of the COPY."""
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
        """Each row is encoded before the next is taken, which may change its values.

        So a `BadRow` is the last that was taken, and its position says nothing. At the first
        `Literal` the format changes to text, for all the rows of this call and of later ones.
        """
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
        return self._write(zip(*self._converted_columns(rows), strict=True))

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
        state_for = functools.cache(lambda oid: codec.state_for_rows([oid] * _AT_ONCE))
        self._elements = []  # for each array, its elements' type and asyncpg's codecs for them
        oids = self._count_timestamps(converters)
        for at in range(len(oids)):
            element = self._oids[at]
            if self.as_text[at]:
                element, oids[at], converters[at] = _TEXT, _CSTRING, converters[at].as_text()
            self._elements.append((element, state_for(oids[at])))
        self._coder = Coder(codec.state_for_rows(oids), converters, self._places)

    def encode_each(self, rows: list[Row]) -> list[bytes]:
        """The arguments of a Bind for each row, with no arrays. A COPY's row is laid out alike."""
        try:
            converted = zip(*self._converted_columns(rows), strict=True)
            return [self._write_row(list(row)) for row in converted]
        except Exception:
            self._blame_any(rows)
            raise

    def _write_row(self, row: list[Any]) -> bytes:
        texts = self._coder.take_literals(row)
        data = _ALL_BINARY + self._codec.protocol.encode_copy(self._coder.state, [row])
        return with_texts(data, texts) if texts else data

    def _encode_all(self, rows: list[Row]) -> bytes:
        columns = self._converted_columns(rows) or [()] * len(self.columns)
        data = self._write(columns)  # so that a bad value is refused also in a row that is dropped
        if self._key and (kept := self._last_of_each(columns)) is not None:
            return self._write([list(map(values.__getitem__, kept)) for values in columns])
        return data

    def _write(self, columns: list[Sequence[Any]]) -> bytes:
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

    def _last_of_each(self, columns: list[Sequence[Any]]) -> list[int] | None:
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
        return self._write([(value,) for value in row])


def _as_integer(converter: Converter) -> Converter:
    def convert(value: Any) -> Any:
        parts = converter.convert(value)
        return parts if type(parts) is Literal else parts[0]

    return replace(converter, convert=convert, to_text=lambda count: converter.text_of((count,)))


def _field(converter: Converter, value: Any) -> str:
    if value is None:
        return "\\N"
    text = converter.text_of(value)
    return text.replace("\\", "\\\\").replace("\t", "\\t").replace("\n", "\\n").replace("\r", "\\r")
