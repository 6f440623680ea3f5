"""Tables and classes that asyncpg has, but does not export."""

from collections.abc import Callable, Mapping
from typing import Any

import asyncpg
from asyncpg.pgproto import pgproto
from asyncpg.protocol import protocol

BUILT_IN_NAMES: Mapping[int, str] = protocol.BUILTIN_TYPE_OID_MAP
BUILT_IN_OIDS: Mapping[str, int] = protocol.BUILTIN_TYPE_NAME_MAP
DecodedUUID = pgproto.UUID  # the subclass of `uuid.UUID` that it decodes to

# Takes each column's position by its name, and the values. No two columns may share a name.
make_record: Callable[[dict[str, int], tuple[Any, ...]], asyncpg.Record]
make_record = protocol._create_record  # type: ignore[attr-defined]
