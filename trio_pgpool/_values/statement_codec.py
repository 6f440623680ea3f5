"""Encodes one statement's arguments, and decodes its rows."""

import contextlib
import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Sequence
from operator import call, countOf, itemgetter, length_hint
from types import NoneType
from typing import Any, NamedTuple

import asyncpg

from .._asyncpg import Protocol, make_record
from .._protocol import Data, Pieces, messages
from .._steps import Steps
from . import binary, large
from .coder import Coder
from .converter import Context, Converter
from .table_coder import Row, TableCoder
from .text_format import TEXT_FORMAT, head_of, take_apart, with_texts

_MOST_PLANS = 64
_MOST_VALUES = 16  # beyond so many arguments, asyncpg is quicker
_MOST_COLUMNS = 6  # and beyond so many columns, unless all have a fixed width
_ALL_BINARY = b"\0\1\0\1"  # a list of formats that has only one, which is binary
_MOST_BYTES_AT_ONCE = 4 << 20
_FIXED_SIZE = {*binary.FIXED_WIDTH, "date", "numeric", "time", "timestamp", "timestamptz", "uuid"}
_SIZE_IS_SEEN = {  # from a value's length, if not from its type
    *_FIXED_SIZE,
    *(f"{name}[]" for name in _FIXED_SIZE),
    *("bpchar", "bytea", "text", "varchar"),
}
_FIRST_VALUE = 7  # in a DataRow, after its kind, its length and its number of columns
_read_length = struct.Struct("!i").unpack_from


class _Plan(NamedTuple):
    """For arguments of certain classes."""

    packers: tuple[binary.Packer, ...] | None  # None if asyncpg must encode them
    converts: bool  # one of them is not of its type's own class
    has_converter: bool  # which may find the same of a value, as of a naive datetime
    # The arguments that could be large: each position, and the length up to which it is not.
    sized: tuple[tuple[int, int], ...]


class StatementCodec:
    """It holds all that it needs, and so outlives the types that a session forgets."""

    def __init__(
        self,
        protocol: Protocol,
        context: Context,
        coder: Coder,
        parameter_types: list[str | None],
        column_types: dict[str, str | None] | None,
        array_columns: list[int],
        make_table_coder: Callable[[], TableCoder | None],
    ) -> None:
        """The types are given by their names in `binary`. Without columns, asyncpg decodes."""
        self.converted = False  # whether the last `encode` converted a value for its type
        self._protocol, self._context, self._coder = protocol, context, coder
        self._parameter_types = parameter_types
        self._array_columns = array_columns  # those in binary format
        self._make_table_coder = make_table_coder
        self._table_coder: TableCoder | None = None
        self._plans: dict[tuple[type, ...], _Plan] = {}
        self.head = _ALL_BINARY + len(parameter_types).to_bytes(2)
        self._positions = {name: at for at, name in enumerate(column_types or ())}
        self._fixed_row: struct.Struct | None = None
        self._unpackers: list[Callable[[bytes], Any]] | None = None
        if column_types is not None:
            self._choose_decoder(list(column_types.values()))

    def encode(self, args: Sequence[Any], *, at_once: bool = False) -> bytes:
        """What follows the two names in a Bind. May raise `LargeArguments`, unless `at_once`."""
        classes = tuple(map(type, args))
        plan = self._plans.get(classes) or self._plan(classes)
        packers, self.converted, has_converter, sized = plan
        for at, small in sized:
            if length_hint(args[at]) > small and not at_once and large.is_large(args[at]):
                raise large.LargeArguments
        if packers is None:
            data = self._encode_by_asyncpg(args, classes)
        else:
            try:
                data = self.head + b"".join(map(call, packers, args)) + self.result_formats
            except Exception:  # the other way says which argument it was, and why
                data = self._encode_by_asyncpg(args, classes)
        if has_converter:
            self.converted |= self._context.take_conversion()
        return data

    def encode_in_steps(self, args: Sequence[Any]) -> Steps[Data]:
        """Like `encode`, for arguments of any size."""
        rest, split, converted = list(args), {}, False

        def encode_array(at: int, items: list[Any]) -> bytes | None:
            nonlocal converted
            alone = [items if other == at else None for other in range(len(args))]
            formats, values, _ = take_apart(self.encode(alone, at_once=True))
            converted |= self.converted
            return None if formats[at] == TEXT_FORMAT else values[at][4:]

        for at, _ in self._plan(tuple(map(type, args))).sized:
            with contextlib.suppress(Exception):  # encoding it whole will say what is wrong
                if large.is_large(args[at]):
                    encode = functools.partial(encode_array, at)
                    pieces = yield from large.split(self._parameter_types[at], args[at], encode)
                    if pieces is not None:
                        rest[at], split[at] = None, pieces
        data = self.encode(rest, at_once=True)
        if not split:
            return data
        self.converted |= converted
        formats, values, end = take_apart(data)
        whole = (
            messages.int32(len(split[at])) + split[at] if at in split else value
            for at, value in enumerate(values)
        )
        return Pieces([head_of(formats), *whole, end])

    def encode_many(self, rows: Sequence[Any]) -> list[bytes] | None:
        """For each, what `encode` has between `head` and `result_formats`.

        Gives None if they must be encoded one by one, as to tell which of them is refused.
        """
        coder = self._table_coder = self._table_coder or self._make_table_coder()
        if coder is None or countOf(map(type, rows), tuple) != len(rows):
            return None
        if countOf(map(len, rows), len(coder.converters)) != len(rows):
            return None
        try:
            if self._size_of(rows) > _MOST_BYTES_AT_ONCE:
                return None
            columns = coder.convert_columns(rows)
            return None if coder.has_literal(columns) else coder.encode_each(columns)
        except Exception:
            return None
        finally:
            self.converted = self._context.take_conversion()

    @functools.cached_property
    def most_rows_at_once(self) -> int:
        """For `encode_many`. It cannot tell the size of a document, say, before it is encoded."""
        return 4000 if _SIZE_IS_SEEN.issuperset(self._parameter_types) else 100

    def _size_of(self, rows: Sequence[Row]) -> int:
        """Roughly, before they are encoded."""
        return sum(
            sum(map(length_hint, map(itemgetter(at), rows)))
            * (large.BYTES_PER_ELEMENT if large.is_array(name) else 1)
            for at, name in enumerate(self._parameter_types)
            if name not in _FIXED_SIZE
        )

    @functools.cached_property
    def result_formats(self) -> bytes:
        """The end of a Bind, as asyncpg writes it."""
        count = len(self._parameter_types)
        nulls = self._protocol.encode(self._coder.state, [None] * count)
        formats = 2 + 2 * int.from_bytes(nulls[:2])
        return nulls[formats + 2 + len(binary.NULL) * count :]

    def decode_row(self, data: bytes) -> asyncpg.Record | None:
        """The record, if these DataRows are a single one of plain types. Otherwise None."""
        fixed = self._fixed_row
        if fixed is not None and len(data) == fixed.size:
            length, *values = fixed.unpack(data)
            # Only a row without a NULL has this length.
            return make_record(self._positions, tuple(values)) if length == len(data) - 1 else None
        if self._unpackers is None or _read_length(data, 1)[0] != len(data) - 1:
            return None
        values, end = [], _FIRST_VALUE
        for unpack in self._unpackers:
            (length,) = _read_length(data, end)
            end += 4 if length < 0 else 4 + length
            if 0 <= length < large.LARGE:
                values.append(unpack(data[end - length : end]))
            elif length < 0:
                values.append(None)
            else:  # a slice of it would be one more copy
                view = memoryview(data)[end - length : end]
                values.append(str(view, "utf-8") if unpack is bytes.decode else bytes(view))
        return make_record(self._positions, tuple(values))

    def decode(self, pieces: Iterable[bytes]) -> Steps[list[Any]]:
        if self._array_columns:
            return self._decode_with_arrays(pieces)
        return self._protocol.decode(self._coder.state, pieces)

    def _decode_with_arrays(self, pieces: Iterable[bytes]) -> Steps[list[Any]]:
        decode, records = functools.partial(self._protocol.decode, self._coder.state), []
        for is_large, alike in itertools.groupby(pieces, large.is_large_row):
            if not is_large:
                records += yield from decode(alike)
                continue
            for row in alike:
                records.append((yield from large.decode_row(row, self._array_columns, decode)))
                yield
        return records

    def _choose_decoder(self, types: list[str | None]) -> None:
        if all(name in binary.FIXED_WIDTH for name in types):
            values = "".join(f"4x{binary.FIXED_WIDTH[str(name)]}" for name in types)
            self._fixed_row = struct.Struct(f"!xi2x{values}")
        if len(types) <= _MOST_COLUMNS and all(name in binary.UNPACKERS for name in types):
            self._unpackers = [binary.UNPACKERS[name] for name in types]

    def _plan(self, classes: tuple[type, ...]) -> _Plan:
        converts, conversions = self._coder.plans.get(classes) or self._coder.plan(classes)
        packers = None
        if len(classes) == len(self._parameter_types) <= _MOST_VALUES:
            found = list(map(_packer, self._parameter_types, self._coder.converters, classes))
            packers = None if None in found else tuple(filter(None, found))
        if len(self._plans) >= _MOST_PLANS or len(classes) > _MOST_VALUES:
            self._plans.clear()
        arguments = zip(self._parameter_types, self._coder.converters, classes, strict=False)
        sized = tuple(
            (at, 0 if large.is_array(name) else large.LARGE)
            for at, (name, converter, kind) in enumerate(arguments)
            if large.can_be_split(name, converter, kind)
        )
        plan = self._plans[classes] = _Plan(packers, converts, bool(conversions), sized)
        return plan

    def _encode_by_asyncpg(self, args: Sequence[Any], classes: tuple[type, ...]) -> bytes:
        coder, texts = self._coder, None
        _, conversions = coder.plans.get(classes) or coder.plan(classes)
        if conversions:
            args = converted = coder.convert(args, conversions)
            texts = coder.takes_text and coder.take_literals(converted)
        data = self._protocol.encode(coder.state, args)
        if texts:
            self.converted = True
            return with_texts(data, texts)
        return data


def _packer(type_name: str | None, converter: Converter, kind: type) -> binary.Packer | None:
    pack, convert = binary.PACKERS.get(type_name), converter.convert
    # The server refuses even a NULL in binary if its type has no binary form.
    if pack is not None and kind is NoneType:
        return binary.pack_null
    if pack is None or (converter.takes_text and issubclass(kind, str)):
        return None
    return pack if kind in converter.ready else lambda value: pack(convert(value))
