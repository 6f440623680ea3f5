"""Connection strings and options, as checked values. Nothing here opens a socket."""

from .begin import (
    BeginOptions,
    Isolation,
    Settings,
    TransactionOptions,
    check_flag,
    check_no_timeout,
    check_settings,
)
from .dsn import Host, Keepalive, Target, is_text, parse_dsn, replace_dsn
from .fence import Fence, HeldLock
from .options import (
    Endpoint,
    Json,
    Limits,
    Password,
    Server,
    Setup,
    Types,
    check_count,
    check_seconds,
    for_own_connections,
    make_endpoint,
)
from .search_path import SchemaList, fold_unquoted
from .virtual_session import VirtualSession
