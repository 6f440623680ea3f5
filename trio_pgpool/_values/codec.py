"""All that one session needs to encode and decode values."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from .._asyncpg import Protocol
from .._protocol import Column, Description
from .coder import Coder
from .converter import Converter
from .registry import AS_TEXT, TypeRegistry
from .statement_codec import StatementCodec
from .table_coder import TableCoder, binary_type


class Codec:
    """It is also its converters' `Context`."""

    def __init__(
        self, protocol: Protocol, reported: Mapping[str, str], session_zone: Callable[[], str]
    ) -> None:
        self.protocol = protocol
        self.reported = reported
        # Decodes the json and jsonb that have no codec of the user's. With None, they stay text.
        self.json_loads: Callable[[str], Any] | None = None
        self.row_encoders: dict[Hashable, Any] = {}  # of COPYs, while their types are known
        self._session_zone = session_zone
        self._converted = False
        self.registry = TypeRegistry(protocol.types, self)

    def session_zone(self) -> str:
        return self._session_zone()

    def note_conversion(self) -> None:
        self._converted = True

    def take_conversion(self) -> bool:
        converted, self._converted = self._converted, False
        return converted

    def decode_json_by(self, loads: Callable[[str], Any] | None) -> None:
        self.json_loads = loads

    def forget_types(self) -> None:
        self.registry.forget()
        self.row_encoders.clear()

    def for_statement(self, description: Description, record_class: type | None) -> StatementCodec:
        """The types in the description must be known."""
        registry, (oids, columns) = self.registry, description
        parameters, converters = list(oids), [registry.converter(oid) for oid in oids]
        for at, converter in enumerate(converters):
            if not converter.binary:
                parameters[at], converters[at] = AS_TEXT, converter.as_text()
        read_as = [Column(label, registry.read_as(oid)) for label, oid in columns]
        state = self.protocol.statement(parameters, read_as, record_class)
        places = [f"query argument ${number + 1}" for number in range(len(oids))]
        column_types = {label: registry.plain_type(oid) for label, oid in columns}
        # Only asyncpg can make a record of a subclass, or one with two columns of one name.
        is_plain = record_class is None and len(column_types) == len(columns)
        return StatementCodec(
            self.protocol,
            self,
            Coder(state, converters, places),
            [registry.array_name(oid) or registry.plain_type(oid) for oid in oids],
            column_types if is_plain else None,
            [at for at, (_, oid) in enumerate(read_as) if registry.is_array(oid)],
            functools.partial(self._for_parameters, oids),
        )

    def for_table(self, types: Sequence[tuple[int, Converter]], places: list[str]) -> TableCoder:
        return TableCoder(self.protocol, self, types, places)

    def _for_parameters(self, oids: Sequence[int]) -> TableCoder | None:
        """Made only when it is needed, and by then a row type may have other fields."""
        registry = self.registry
        if registry.unknown(oids) or registry.row_types(oids):
            return None
        types = [binary_type(registry, oid) for oid in oids]
        return self.for_table(types, []) if types and all(one.binary for _, one in types) else None
