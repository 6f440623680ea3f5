"""Python values to and from PostgreSQL's, by way of asyncpg. No I/O."""

from .codec import Codec
from .large import LargeArguments
from .plain import items_of, refuse_table
from .row_encoder import ArraysEncoder, BadRow, CopyEncoder
from .statement_codec import StatementCodec
from .table_coder import Row
from .type_info import TYPE_BY_NAME, TypeInfo, read_types, types_query
