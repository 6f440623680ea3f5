"""`open_pool`: its options, and the pool's life."""

from collections.abc import AsyncIterator
from ssl import SSLContext

import trio

from .._config import (
    BeginOptions,
    Json,
    Limits,
    Password,
    Server,
    Settings,
    Setup,
    check_count,
    check_flag,
    check_settings,
    make_endpoint,
)
from .._errors import is_only
from .._mistakes import opener
from .._supervisor import Supervisor, Telemetry
from .pool import Pool
from .tickets import Submissions


@opener
async def open_pool(
    *servers: str | Server,
    size: int = 4,
    password: Password | None = None,
    ssl: SSLContext | None = None,
    settings: Settings | None = None,
    role: str | None = None,
    setup: Setup | None = None,
    json: Json | None = None,
    wait_timeout: float = 30,
    max_waiting: int = 10_000,
    max_per_key: int | None = None,
    idle_timeout: float | None = None,
    warn_after: float | None = 10,
    connect_timeout: float | None = None,
    reconnect_delay: tuple[float, float] = (0.05, 5),
    health_interval: float = 10,
    grace: float = 5,
    max_lifetime: float | None = None,
    pooler: bool | None = None,
    require_server: bool = True,
    telemetry: Telemetry | None = None,
) -> AsyncIterator[Pool]:
    """Keep a pool of supervised connections for the length of an ``async with`` block.

    Any task of the same :func:`trio.run` may use the pool, and so may shielded clean-up code
    after the block is cancelled. On exit, submitted batches and transactions of outside tasks
    get ``grace`` to finish. Then no task, socket or server session remains.

    Args:
        servers: Connection strings or :class:`Server` objects, used side by side. With none, the
            ``PG*`` environment variables apply.
        size: Connections per server, until :meth:`Pool.resize`.
        password: In place of the connection string's. A function, sync or Trio-async, is asked
            at each login.
        ssl: Require TLS with this context, in place of the connection string's TLS parameters.
        settings: For every transaction, such as ``statement_timeout``. A transaction's own win.
        role: The role of each transaction that names none.
        setup: ``async def setup(types)``, run once per connection to register codecs. See
            :class:`Types`.
        json: Anything with ``dumps`` and ``loads``, such as the :mod:`json` module. ``json`` and
            ``jsonb`` are then Python values, and ``None`` is SQL's NULL.
        wait_timeout: The longest wait for a free connection, before :exc:`PoolTimeout`.
        max_waiting: Past this many waiters, one of the ``queue_key`` with the longest queue gets
            :exc:`PoolOverloaded` at once.
        max_per_key: The most connections that one ``queue_key`` may hold, of all servers together.
        idle_timeout: A connection unused for this long logs out, and logs in again when a request
            finds no free one. Pings do not count as use.
        warn_after: A transaction that is open for longer is logged once, with the line that
            opened it and its last statement. ``None`` turns that off.
        connect_timeout: The time that each host gets for a login: 10 seconds, unless the
            connection string names another.
        reconnect_delay: The first and the longest back-off between logins, jittered.
        health_interval: Idle time before a ping.
        grace: The limit on a ping, a clean-up, a cancelled COMMIT, and each step of closing.
        max_lifetime: Replace a connection between transactions after this long, less up to a
            fifth.
        pooler: Whether a transaction pooler such as PgBouncer sits in between. Detected if
            ``None``. ``False`` is safe only for one in session mode.
        require_server: Wait until every connection has had its first try, and raise
            :exc:`ConnectError` if no writable server answered. ``False`` lets the program start
            while the database is down.
        telemetry: A :class:`trio_pgpool.otel.OpenTelemetry`, for spans and metrics.

    Raises:
        ValueError: Or :exc:`TypeError`, for a bad option, before any socket opens.
    """
    check_count("size", size)
    check_flag("require_server", require_server)
    if not (telemetry is None or isinstance(telemetry, Telemetry)):
        raise TypeError(f"telemetry must be an OpenTelemetry, not {type(telemetry).__name__}")
    defaults = Server("", size=size, password=password, ssl=ssl, pooler=pooler)
    endpoints = [
        make_endpoint(one, defaults, setup, connect_timeout, json) for one in servers or [""]
    ]
    if all(endpoint.replica for endpoint in endpoints):
        raise ValueError(
            "every server has replica=True; for a pool on a standby alone, leave that out and "
            "put target_session_attrs=standby in its connection string"
        )
    limits = Limits(
        wait_timeout=wait_timeout,
        max_waiting=max_waiting,
        reconnect_delay=reconnect_delay,
        health_interval=health_interval,
        grace=grace,
        max_lifetime=max_lifetime,
        max_per_key=max_per_key,
        idle_timeout=idle_timeout,
        warn_after=warn_after,
    )
    pool_settings = check_settings(settings, role)

    supervisor = Supervisor("pool", endpoints, limits, telemetry=telemetry)
    submissions = Submissions(supervisor)
    try:
        async with supervisor.running(submissions.all_finished):
            if require_server:
                await supervisor.require_server()
            yield Pool(supervisor, submissions, BeginOptions(pool_settings))
    except BaseException as error:
        submissions.report(None if is_only(error, trio.Cancelled) else error)
        raise
    else:
        submissions.report(None)
    finally:
        if supervisor.observer is not None:
            supervisor.observer.close()
