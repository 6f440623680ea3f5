"""One asyncpg connection's table of codecs, by type OID."""

from collections.abc import Callable, Iterable
from typing import Any

_BINARY_FORMAT = 1

Function = Callable[[Any], Any]


class TypeTable:
    def __init__(self, settings: Any) -> None:
        self._settings = settings

    def has_codec(self, oid: int) -> bool:
        return self._settings.get_data_codec(oid) is not None

    def has_binary_codec(self, oid: int) -> bool:
        return self._settings.get_data_codec(oid, _BINARY_FORMAT) is not None

    def derive(self, types: Iterable[dict[str, Any]]) -> None:
        """Make codecs for arrays, domains and the like, from rows of asyncpg's own look-up."""
        self._settings.register_data_types(list(types))

    def forget_derived(self) -> None:
        self._settings.clear_type_cache()

    def set_scalar(
        self, oid: int, name: str, encode: Function, decode: Function, form: str
    ) -> None:
        """This also forgets the derived codecs."""
        self._settings.add_python_codec(oid, name, "", [], "scalar", encode, decode, form)

    def set_composite(
        self, oid: int, name: str, schema: str, parts: list[dict[str, Any]], decode: Function
    ) -> None:
        self._settings.add_python_codec(
            oid, name, schema, parts, "composite", tuple, decode, "tuple"
        )

    def set_alias(
        self, oid: int, name: str, schema: str, like: str | int, form: str | None
    ) -> None:
        self._settings.set_builtin_type_codec(oid, name, schema, "scalar", like, form)

    def remove(self, oid: int) -> None:
        self._settings.remove_python_codec(oid, "", "")
