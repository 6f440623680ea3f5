"""What the pool remembers of statements and routines, and for how long it trusts that. No I/O.

A session has a `StatementCache`, which it asks at each transaction and each statement. The sessions
of one database share a `Database`, whose `CatalogWatcher` says when to look at the catalog.
"""

from .catalog import CatalogWatcher, Look, Owner
from .database import Database, Databases, Described
from .probe import new_probe
from .queries import HAS_NEW_ROUTINE, HAS_WRITTEN, IDENTITY
from .stale import ReadNotCommitted, raise_if_stale, stale
from .statements import Context, PreparedStatement, StatementCache
