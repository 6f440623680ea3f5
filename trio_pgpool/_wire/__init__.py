"""All that knows asyncpg's connection, trio-asyncio or protocol bytes, and nothing of a pool."""

from .._protocol import Column
from .catalog import look_at_catalog, mislabelled_functions
from .codec import BadRow, Notice, Row, items_of
from .copy import copy_in, copy_out, copyable_query, format_options
from .copy_rows import Destination, Take
from .ending import autocommit, clean_up, commit, recover
from .guard import traits_of
from .login import Login, Search, log_in, visit
from .notices import Notices
from .pipeline import Pipeline
from .portal import Portal
from .prepare import prepare
from .proxies import ON_PRIMARY
from .query import (
    execute,
    fetch,
    listen,
    release_savepoint,
    restart_if_stale,
    savepoint,
    undo_savepoint,
)
from .read_only import refused_as_read_only, says_read_only
from .server_info import (
    ServerInfo,
    ask_values,
    encryption,
    end_stray_session,
    read_server_info,
)
from .session import Session
from .transport import Poller, Route
from .upsert import Upsert
from .upsert_target import KeyColumn
