"""Python values to and from PostgreSQL's, by way of asyncpg. No I/O."""

from .codec import Codec, Row
from .plain import items_of
from .row_encoder import ArraysEncoder, BadRow, CopyEncoder
from .statement_codec import StatementCodec
from .type_info import TYPE_BY_NAME, TypeInfo, read_types, types_query
