"""The user's `setup`, and the `Types` with which it registers codecs."""

from collections.abc import Callable
from typing import Any

import asyncpg
import trio

from .._asyncpg import BUILT_IN_OIDS
from .._config import Endpoint
from .._errors import ConnectionLost
from .._session import Session
from .._values import TYPE_BY_NAME, TypeInfo


class SetupFailed(Exception):
    """The user's `setup` raised."""


async def run_setup(session: Session, endpoint: Endpoint) -> None:
    if endpoint.json is not None:  # first, so that a codec from `setup` replaces it
        session.codec.registry.set_json(endpoint.json)
    if endpoint.setup is None:
        return
    types = _Types(session)
    try:
        await endpoint.setup(types)
    except ConnectionLost:
        raise
    except Exception as error:
        raise SetupFailed(f"setup raised {error!r}") from error
    finally:
        types.expired = True
    await session.stream.settle()  # it may have cancelled a look-up of its own


class _Types:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.expired = False

    async def set_type_codec(
        self,
        typename: str,
        *,
        schema: str = "public",
        encoder: Callable[[Any], Any],
        decoder: Callable[[Any], Any],
        format: str = "text",
    ) -> None:
        info = await self._find(typename, schema, "bepc")
        if info.kind == "c" and format != "tuple":
            raise asyncpg.UnsupportedClientFeatureError(
                f"{schema}.{typename} is a composite type, whose codec needs format='tuple'"
            )
        self._session.codec.registry.set_codec(info, encoder, decoder, format)

    async def set_builtin_type_codec(
        self, typename: str, *, schema: str = "public", codec_name: str, format: str | None = None
    ) -> None:
        info = await self._find(typename, schema, "bepd")
        self._session.codec.registry.alias_codec(info, codec_name, format)

    async def _find(self, name: str, schema: str, kinds: str) -> TypeInfo:
        """A type, whose kind must be one of these from `pg_type.typtype`."""
        if self.expired:
            raise trio.ClosedResourceError("codecs can be registered only while setup runs")
        builtin = schema == "pg_catalog" and not name.endswith("[]")
        if builtin and (known := BUILT_IN_OIDS.get(name.lower())):
            return TypeInfo(known, schema, name, "b", ",", 0)
        rows = await self._session.query(TYPE_BY_NAME, name, schema)
        if not rows:
            raise ValueError(f"unknown type: {schema}.{name}")
        ((oid, kind, is_array, sender),) = rows
        if is_array == "t" or kind not in kinds:
            raise asyncpg.InterfaceError(
                f"{schema}.{name} cannot have this codec: set it on the type that it is made from"
            )
        return TypeInfo(int(oid), schema, name, kind, ",", 0, sender=sender)
