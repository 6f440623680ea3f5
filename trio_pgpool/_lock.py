"""An advisory lock on a supervised connection, so that one process among many runs a job.

Two clocks bound a silence. The holder gives up `health_interval + grace` after it sent the last
ping that was answered. The server ends the session `health_interval + 2 * grace` after it answered
that ping, by `idle_session_timeout`. The second clock starts later and runs longer, so the block
has at least `grace` to unwind before another process can enter.

A paused holder cannot be stopped in time, so two more advisory locks fence its transactions.
Each holder keeps a lock with a random number, its *term*. In front of its COMMIT, a fenced
transaction takes the *gate* shared, and fails if it finds that its term is no longer locked. A new
holder enters only once no term is locked and it has had the gate to itself for a moment. By then
each transaction that passed the check in an earlier term has ended, and no other can pass it.
"""

import contextlib
import hashlib
import math
import secrets
from collections.abc import AsyncIterator
from ssl import SSLContext

import asyncpg
import trio

from ._backoff import jittered
from ._config import (
    Endpoint,
    Fence,
    HeldLock,
    Limits,
    Password,
    Server,
    check_seconds,
    for_own_connections,
    is_text,
    make_endpoint,
)
from ._errors import ConnectError, LockLost, PoolError, describe
from ._mistakes import opener
from ._routes import ON_PRIMARY
from ._session import Session
from ._supervisor import (
    LoginHooks,
    Supervisor,
    ask_primary,
    leave_clean,
    on_a_primary,
    process_id,
    require_dedicated,
)

# A waiter asks again and again. Waiting inside the server would hold a snapshot for as long, which
# keeps VACUUM from its work, and would hide a dead link.
_RETRY_SECONDS = 0.5
_RELEASE = (
    f"{ON_PRIMARY}SELECT WHERE pg_catalog.pg_advisory_unlock_all() IS NULL"
    " OR pg_catalog.set_config('idle_session_timeout', NULL, false) IS NULL"
)
# A session that ends frees its locks one by one, so its term may outlast its lock.
_TAKE = """CASE WHEN NOT pg_catalog.pg_try_advisory_lock('{number}'::pg_catalog.int8) THEN NULL
    WHEN EXISTS (SELECT FROM pg_catalog.pg_locks JOIN pg_catalog.pg_database d ON d.oid = database
        WHERE locktype = 'advisory' AND classid = {terms} AND objsubid = 2
        AND mode = 'ExclusiveLock' AND datname = pg_catalog.current_database()) THEN NULL
    WHEN NOT pg_catalog.pg_try_advisory_xact_lock('{gate}'::pg_catalog.int8) THEN NULL
    WHEN pg_catalog.pg_try_advisory_lock({terms}, {term}) THEN pg_catalog.current_database() END"""
# A crash gives out again any transaction id that is not on disk, so a WAL record puts ours there.
# A promoted standby may lack that record, but it has a higher timeline, which goes in front.
_TOKEN = f"""{ON_PRIMARY}SELECT pg_catalog.pg_current_xact_id(),
    pg_catalog.left(pg_catalog.pg_walfile_name(
        pg_catalog.pg_logical_emit_message(true, 'trio_pgpool', '')), 8),
    pg_catalog.set_config('synchronous_commit', 'local', true)"""
_ID_BITS = 48
_LONGEST_SILENCE = 2_000_000  # seconds; the server counts milliseconds in 32 bits


@opener
async def open_lock(
    dsn: str | Server,
    key: int | str,
    *,
    password: Password | None = None,
    ssl: SSLContext | None = None,
    pooler: bool | None = None,
    connect_timeout: float | None = None,
    reconnect_delay: tuple[float, float] = (0.05, 5),
    health_interval: float = 10,
    grace: float = 5,
) -> AsyncIterator[HeldLock]:
    """Hold an advisory lock for the length of a block, on a supervised connection of its own.

    Entry waits, through outages too, until this process has the lock. A holder that is paused can
    still act before it learns of the loss, so give its transactions the lock as ``fence``.

    Args:
        dsn: A connection string or a :class:`Server` for the primary, directly or through a
            pooler in session mode.
        key: A 64-bit integer, or a name. It stands for the same lock in every process that uses
            this database.
        password: As for :func:`open_pool`.
        ssl: As for :func:`open_pool`.
        pooler: As for :func:`open_pool`.
        connect_timeout: As for :func:`open_pool`.
        reconnect_delay: As for :func:`open_pool`.
        health_interval: Time between pings.
        grace: The limit on a ping, and on closing. A silent holder gives up after
            ``health_interval + grace``, and the server frees its lock ``grace`` later.

    Raises:
        LockLost: If the connection was lost or went silent. The block was cancelled.
        ConnectError: If the first login is refused for good: for a wrong password, a transaction
            pooler or a standby.
    """
    number = _number(key)
    check_seconds("health_interval", health_interval)
    # The lock sends the pings itself, since it must know when each one left.
    limits = Limits(reconnect_delay=reconnect_delay, health_interval=math.inf, grace=grace)
    if health_interval + 2 * grace > _LONGEST_SILENCE:
        raise ValueError(f"health_interval + 2 * grace must be at most {_LONGEST_SILENCE} seconds")
    server = for_own_connections(dsn, "open_lock")
    defaults = Server("", password=password, ssl=ssl, pooler=pooler)
    endpoint = on_a_primary(make_endpoint(server, defaults, connect_timeout=connect_timeout))
    lock = _Lock(endpoint, key, number, health_interval, grace)
    supervisor = Supervisor(
        "lock", [endpoint], limits, LoginHooks(lock.prepare), runs_transactions=False
    )
    async with supervisor.running(lock.release):
        held_lock = await lock.acquire(supervisor)
        with lock.held:
            yield held_lock
            # A block that reached no checkpoint was not stopped, but may not have run alone.
            if trio.current_time() >= lock.held.deadline:
                lock.held.cancel()
        if lock.held.cancel_called:
            raise lock.loss()


def _number(key: object) -> int:
    if isinstance(key, str):
        if not (key and is_text(key)):
            raise ValueError("key must not be empty, or hold a NUL or a lone surrogate")
        return int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], signed=True)
    if isinstance(key, bool) or not isinstance(key, int):
        raise TypeError(f"key must be an int or a str, not {type(key).__name__}")
    if not -(2**63) <= key < 2**63:
        raise ValueError("key must fit in a signed 64-bit integer")
    return int(key)


class _Lock:
    def __init__(
        self, endpoint: Endpoint, key: int | str, number: int, interval: float, grace: float
    ) -> None:
        self.held = trio.CancelScope()  # around the block; each answered ping moves its deadline
        self._endpoint = endpoint
        self._key, self._number = key, number
        digest = hashlib.sha256(b"trio_pgpool fence %d" % number).digest()
        self._gate = int.from_bytes(digest[:8], signed=True)
        self._terms = int.from_bytes(digest[8:12]) >> 1  # the first key of each term's lock
        self._interval = interval
        self._grace = grace
        self._pinging = trio.CancelScope()
        self._session: Session | None = None
        self._pid = ""
        self._cause: Exception | None = None

    async def prepare(self, session: Session) -> None:
        await require_dedicated(session, self._endpoint, "open_lock", listens=False)
        limit = math.ceil((self._interval + 2 * self._grace) * 1000)
        await ask_primary(
            session, f"pg_catalog.set_config('idle_session_timeout', '{limit}', false)"
        )
        pid = await process_id(session)
        if self.held.deadline == math.inf:  # a later session does not have the lock
            self._session, self._pid = session, pid

    async def acquire(self, supervisor: Supervisor) -> HeldLock:
        while True:
            try:
                await supervisor.require_server()
            except ConnectError as error:
                if not error.retryable:
                    raise
            session, sent_at = self._session, trio.current_time()
            if session is not None and (held_lock := await self._take(session)):
                break
            await trio.sleep(jittered(min(_RETRY_SECONDS, self._interval), 0.2))
        self._renew(sent_at)
        supervisor.start_task(lambda: self._ping(session, sent_at), "lock pings")
        supervisor.start_task(lambda: self._watch(session, supervisor), "lock watch")
        return held_lock

    async def _take(self, session: Session) -> HeldLock | None:
        with contextlib.suppress(PoolError, asyncpg.QueryCanceledError):
            with trio.move_on_after(self._grace) as waiting:
                held_lock = await self._try(session)
                # An answer that was read late, after a pause of this process, may be out of date.
                if not waiting.cancel_called:
                    return held_lock
        session.hang_up(f"asking for the lock failed, or took over {self._grace:g} s (grace)")
        return None

    async def _try(self, session: Session) -> HeldLock | None:
        gate, terms, term = self._gate, self._terms, secrets.randbits(31)
        take = _TAKE.format(number=self._number, gate=gate, terms=terms, term=term)
        if not (database := await ask_primary(session, take)):
            return None
        fence = Fence(self._key, database, gate, (terms, term))
        try:
            transaction_id, timeline, _ = await session.query_values(_TOKEN, 3)
        except asyncpg.QueryCanceledError:
            raise
        except asyncpg.PostgresError as error:  # some services refuse the WAL functions
            return HeldLock(fence, describe(error))
        return HeldLock(fence, int(timeline, 16) << _ID_BITS | int(transaction_id))

    def _renew(self, sent_at: float) -> None:
        if not self.held.cancel_called:
            self.held.deadline = sent_at + self._interval + self._grace

    async def _ping(self, session: Session, sent_at: float) -> None:
        with self._pinging:
            try:
                while True:
                    await trio.sleep_until(sent_at + self._interval)
                    sent_at = trio.current_time()
                    if await process_id(session) != self._pid:
                        session.abort("a proxy has moved the connection to another session")
                        return
                    self._renew(sent_at)
            except (PoolError, asyncpg.PostgresError) as error:
                self._lose(error)

    async def _watch(self, session: Session, supervisor: Supervisor) -> None:
        await supervisor.until(lambda: session.state == "broken")
        if session.state == "broken":
            self._lose(session.error())

    def _lose(self, cause: Exception) -> None:
        if not self.held.cancel_called:
            self._cause = cause
            self.held.cancel()

    def loss(self) -> LockLost:
        silence = f"no ping was answered for {self._interval + self._grace:g} s"
        reason = describe(self._cause) if self._cause else f"{silence} (health_interval + grace)"
        error = LockLost(f"lost the lock {self._key!r}: {reason}")
        error.__cause__ = self._cause
        return error

    async def release(self) -> None:
        """Logging out frees the lock too, but a pooler may keep the session, or clean it later."""
        self._pinging.cancel()
        if (session := self._session) is None:
            return
        if self.held.cancel_called:
            session.hang_up("the lock was lost")
        elif session.pooled:
            await leave_clean(session, _RELEASE)
