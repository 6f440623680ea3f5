"""Every private name of asyncpg and trio-asyncio that the pool uses, behind a few calls.

asyncpg authenticates, encodes and decodes, but owns no socket. `tests/test_asyncpg.py` tries each
call, so run it first when you raise the bound on either library's version.
"""

from .login import connect
from .names import BUILT_IN_NAMES, BUILT_IN_OIDS, DecodedUUID, make_record
from .protocol import COPY_HEADER, COPY_TRAILER, Protocol, UnknownType
from .type_table import TypeTable
