"""What differs between a direct connection and each kind of pooler. No I/O.

A session has one `Route`, which gives the commands that begin, end and reset its transactions.
"""

from .poolers import ON_PRIMARY, SessionPooler
from .proxies import NO_PROXY, PGBOUNCER, PGPOOL, PGPOOL_RAW, UNKNOWN, Proxy, recognise_proxy
from .route import (
    BEGIN_READ_COMMITTED,
    GUARD_SAVEPOINT,
    LOCK_IS_ELSEWHERE,
    LOCK_WAS_LOST,
    NEW_SCHEMA,
    ROUTINES_CHANGED,
    WROTE,
    LoginState,
    Route,
    keeping_session,
    news_in,
)
