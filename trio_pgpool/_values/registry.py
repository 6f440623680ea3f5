"""One session's types: for each a converter of ours, and a codec in asyncpg's table.

Values are converted before asyncpg sees them, by a user's encoder too. So the codecs that we give
to asyncpg only decode, and pass on what they are given to encode.

Inside a row value every field travels in binary, and asyncpg would read that with a text codec if
the field's type had one. So a type's own OID always has a binary codec, if only one that refuses.
Where such a type can travel as text, asyncpg is told a made-up OID, which has the text codec.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import asyncpg

from .._asyncpg import BUILT_IN_NAMES, BUILT_IN_OIDS, TypeTable
from .._config import Json
from . import containers, scalars
from .converter import Context, Converter
from .documents import dump_json, jsonb_loader
from .plain import to_str
from .times import time_types
from .type_info import TypeInfo

AS_TEXT = 705  # `unknown`, which asyncpg reads and writes as a str in text format
_BYTEA, _TEXT_ARRAY = 17, 1009
_TEXT, _OID, _OID_ARRAY, _LSN, _JSON, _JSONB = 25, 26, 1028, 3220, 114, 3802
# The types whose binary form is their text behind a prefix, by the C function that sends it.
_PREFIXES = {
    **dict.fromkeys(["textsend", "varcharsend", "bpcharsend", "json_send", "enum_send"], b""),
    **dict.fromkeys(["jsonb_send", "ltree_send", "lquery_send", "ltxtq_send"], b"\1"),
}
_SENDERS = {_TEXT: "textsend", 1042: "bpcharsend", 1043: "varcharsend"}
_SENDERS |= {_JSON: "json_send", _JSONB: "jsonb_send"}

Function = Callable[[Any], Any]


def _prefix(info: TypeInfo) -> bytes | None:
    return _PREFIXES.get(info.sender or _SENDERS.get(info.oid, ""))


def _raw_text(info: TypeInfo) -> Callable[[bytes], str] | None:
    """Gives the text for a value in binary form, if the type is one where that can be told."""
    prefix = _prefix(info)
    return None if prefix is None else lambda data: data[len(prefix) :].decode()


class TypeRegistry:
    def __init__(self, table: TypeTable, context: Context) -> None:
        self.custom: set[int] = set()  # the types with a codec of the user's
        self.types: dict[int, TypeInfo] = {}  # those that were looked up
        self._table, self._context = table, context
        self._scalars: dict[int, Converter] = {}  # these outlive `forget`
        self._composite_codecs: dict[int, tuple[Function, Function]] = {}
        self._read_as: dict[int, int] = {}  # the OID with the text codec, for a text-only scalar
        self._aliased_domains: set[int] = set()
        self._arrays: dict[tuple[int, str], int] = {}
        self._made_up = itertools.count(2**32 - 1, -1)
        for oid, name in BUILT_IN_NAMES.items():
            if name in scalars.BUILT_IN:
                self._scalars[oid] = scalars.BUILT_IN[name]
            elif table.has_codec(oid) and not table.has_binary_codec(oid):
                self._set_text_only(oid, name, scalars.TEXT_ONLY, AS_TEXT)
        # asyncpg has codecs of its own for these two, which use none of the user's.
        self._scalars[_TEXT_ARRAY] = containers.array_of(scalars.TEXT, ",", context)
        self._scalars[_OID_ARRAY] = containers.array_of(self._scalars[_OID], ",", context)
        self._set(_LSN, "pg_lsn", scalars.LSN, int.from_bytes, "binary")
        for oid, (converter, decoder) in time_types(context).items():
            self._set(oid, BUILT_IN_NAMES[oid], converter, decoder, "tuple")
        for oid in _JSON, _JSONB:
            self._set_plain_json(oid)

    def _set_plain_json(self, oid: int) -> None:
        """It takes text. What it gives depends on `json_loads` at the moment of decoding."""
        context, prefix = self._context, _PREFIXES[_SENDERS[oid]]
        start = len(prefix)

        def encode(text: str) -> bytes:
            return prefix + text.encode()

        def decode(data: bytes) -> Any:
            text, loads = data[start:].decode(), context.json_loads
            return text if loads is None else loads(text)

        name = BUILT_IN_NAMES[oid]
        self._table.set_scalar(oid, name, encode, decode, "binary")

    # Types from the catalog.

    def unknown(self, oids: Iterable[int]) -> set[int]:
        """A domain with a codec is looked up too, since a description names only its base."""
        return {
            oid
            for oid in oids
            if not self._table.has_codec(oid)
            or (oid in self._aliased_domains and oid not in self.types)
        }

    def learn(self, oid: int, found: Mapping[int, TypeInfo]) -> None:
        if not self.unknown([oid]):
            return
        info = found[oid]
        for part in info.parts:
            self.learn(part, found)
        prefix = _PREFIXES.get(info.sender)
        if info.kind in "acdmr":
            self._table.derive([info.for_asyncpg()])
        elif prefix == b"":  # asyncpg gives an enum the codec of `text`, and that suits citext too
            self._table.derive([replace(info, kind="e").for_asyncpg()])
            self._scalars[oid] = self._scalars[_TEXT]
        elif prefix:
            self._set_prefixed(oid, info.name, prefix, to_str, str, (str,))
        else:
            self._set_text_only(oid, info.name, scalars.TEXT_ONLY, AS_TEXT)
        self.types[oid] = info
        if custom := self._composite_codecs.get(oid):
            self._table.set_composite(oid, info.name, info.schema, self._known(), custom[1])

    def forget(self) -> None:
        self.types.clear()
        for oid in self._composite_codecs:
            self._table.remove(oid)
        self._table.forget_derived()

    def _known(self) -> list[dict[str, Any]]:
        """asyncpg drops the codecs that it made from others whenever it is given a new one."""
        return [info.for_asyncpg() for info in self.types.values() if info.kind in "acdmr"]

    # What a statement needs.

    def converter(self, oid: int) -> Converter:
        if (scalar := self._scalars.get(oid)) is not None:
            return scalar
        if (info := self.types.get(oid)) is None:
            return scalars.UNCHECKED  # a pseudo-type, such as `record`
        if info.kind == "c":
            fields = {name: self.converter(part) for name, part in info.fields.items()}
            whole = containers.composite_of(info.name, fields, self._context)
            if custom := self._composite_codecs.get(oid):
                return replace(whole, convert=lambda value: whole.convert(custom[0](value)))
            return whole
        inner = self.converter(info.inner)
        if info.kind == "a":
            return containers.array_of(inner, info.delimiter, self._context)
        if info.kind == "d":
            return inner
        make = containers.range_of if info.kind == "r" else containers.multirange_of
        return make(inner, self._context)

    def plain_type(self, oid: int) -> str | None:
        """The name of the built-in type whose codec it has, unless the user has given another."""
        while oid not in self.custom:
            info = self.types.get(oid)
            if info is None or info.kind not in "de":
                return BUILT_IN_NAMES.get(oid)
            oid = info.inner if info.kind == "d" else _TEXT
        return None

    def read_as(self, oid: int) -> int:
        """The OID whose codec reads a column of this type."""
        info = None if oid in self._aliased_domains else self.types.get(oid)
        if info is None or info.kind not in "ad" or self.read_as(info.inner) == info.inner:
            return self._read_as.get(oid, oid)
        inner = self.read_as(info.inner)
        return inner if info.kind == "d" else self._array_of(inner, info.delimiter)

    def _array_of(self, element: int, delimiter: str) -> int:
        """A made-up OID for an array of this type."""
        oid = self._arrays.get((element, delimiter)) or next(self._made_up)
        self._arrays[element, delimiter] = oid
        info = TypeInfo(oid, "", "array", "a", delimiter, element)
        self._table.derive([info.for_asyncpg()])
        return oid

    def is_array(self, oid: int) -> bool:
        info = self.types.get(oid)
        return oid in (_TEXT_ARRAY, _OID_ARRAY) or (info is not None and info.kind == "a")

    def array_name(self, oid: int) -> str | None:
        """Such as "int4[]", or only "[]" unless its elements' type and codec are built in."""
        if not self.is_array(oid):
            return None
        element = {_TEXT_ARRAY: _TEXT, _OID_ARRAY: _OID}.get(oid) or self.types[oid].inner
        return ("" if element in self.custom else BUILT_IN_NAMES.get(element, "")) + "[]"

    def row_types(self, oids: Iterable[int]) -> list[TypeInfo]:
        """The composite types among these, and inside them."""
        infos = [self.types[oid] for oid in oids if oid in self.types]
        inside = [found for info in infos for found in self.row_types(info.parts)]
        return [info for info in infos if info.kind == "c"] + inside

    # The user's codecs.

    def set_json(self, json: Json) -> None:
        dumps = functools.partial(dump_json, json)
        for oid, loads in (_JSON, json.loads), (_JSONB, jsonb_loader(json)):
            prefix = _PREFIXES[_SENDERS[oid]]
            self._set_prefixed(oid, BUILT_IN_NAMES[oid], prefix, dumps, loads, (dict, list))
            self._scalars[oid] = replace(self._scalars[oid], takes_lists=True)

    def set_codec(self, info: TypeInfo, encoder: Function, decoder: Function, form: str) -> None:
        oid, name = info.oid, info.name
        prefix = _prefix(info)
        if info.kind == "c":
            self._composite_codecs[oid] = encoder, decoder
        elif form == "text" and prefix is not None:
            self._set_prefixed(oid, name, prefix, encoder, decoder)
        elif form == "text":
            stand_in = next(self._made_up)
            self._table.set_scalar(stand_in, name, str, decoder, form)
            converter = Converter(lambda value: to_str(encoder(value)), str, binary=False)
            self._set_text_only(oid, name, converter, stand_in)
        elif form == "tuple":
            times = time_types(self._context)
            to_text = times[oid][0].to_text if oid in times else None
            converter = Converter(lambda value: tuple(encoder(value)), to_text)
            self._set(oid, name, converter, decoder, form)
        else:
            converter = Converter(lambda value: scalars.to_bytes(encoder(value)), _raw_text(info))
            self._set(oid, name, converter, decoder, form)
        self.custom.add(oid)
        self.forget()

    def alias_codec(self, info: TypeInfo, like: str | int, form: str | None) -> None:
        oid, name = info.oid, info.name
        if info.kind == "d":
            self._aliased_domains.add(oid)
        model = like if isinstance(like, int) else BUILT_IN_OIDS.get(like, 0)
        converter = scalars.HSTORE if like == "pg_contrib.hstore" else self.converter(model)
        if model in self._read_as and form != "binary":
            self._set_text_only(oid, name, converter, self._read_as[model])
        elif form == "text":
            stand_in = next(self._made_up)
            self._table.set_alias(stand_in, name, "", like, form)
            self._set_text_only(oid, name, replace(converter, binary=False), stand_in)
        else:
            self._table.remove(oid)
            self._table.set_alias(oid, name, info.schema, like, form)
            if model == _BYTEA and info.sender != "byteasend":  # so hex is not this type's text
                converter = replace(converter, to_text=_raw_text(info))
            self._scalars[oid] = converter
            self._read_as.pop(oid, None)
        self.custom.add(oid)
        self.forget()

    def _set(self, oid: int, name: str, converter: Converter, decoder: Function, form: str) -> None:
        unchanged = tuple if form == "tuple" else bytes
        self._table.set_scalar(oid, name, unchanged, decoder, form)
        self._table.derive(self._known())
        self._scalars[oid] = converter
        self._read_as.pop(oid, None)

    def _set_prefixed(
        self,
        oid: int,
        name: str,
        prefix: bytes,
        encoder: Function,
        decoder: Function,
        natural: tuple[type, ...] | None = None,
    ) -> None:
        """A text codec that works in binary too, and so in COPY and inside row values."""
        start = len(prefix)

        def convert(value: object) -> bytes:
            text = encoder(value)
            return prefix + (text if isinstance(text, bytes) else to_str(text).encode())

        converter = Converter(convert, lambda data: data[start:].decode(), natural)
        self._set(oid, name, converter, lambda data: decoder(data[start:].decode()), "binary")

    def _set_text_only(self, oid: int, name: str, converter: Converter, read_as: int) -> None:
        def refuse(data: bytes) -> NoReturn:
            raise asyncpg.UnsupportedClientFeatureError(
                f"{name} is read as text, which cannot be done inside a row value or a range. "
                "Select it as a column of its own, or cast it to text"
            )

        self._set(oid, name, converter, refuse, "binary")
        self._read_as[oid] = read_as
