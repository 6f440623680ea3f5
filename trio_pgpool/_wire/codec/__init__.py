"""Python values to and from PostgreSQL's, by way of asyncpg. No I/O."""

from .asyncpg_codec import AsyncpgCodec, Notice, Row, RowsReply, UnknownType
from .coder import Coder
from .plain import items_of
from .registry import BUILT_IN_NAMES, BUILT_IN_OIDS
from .row_encoder import ArraysEncoder, BadRow, CopyEncoder
from .type_info import TYPE_BY_NAME, TypeInfo, read_types, types_query
