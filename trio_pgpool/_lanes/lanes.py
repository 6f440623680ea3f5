"""`open_lanes`: bulk writes on supervised connections outside the pool."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from ssl import SSLContext
from time import monotonic
from typing import Any, Literal, NoReturn

import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled, enable_ki_protection

from .._bulk import Upsert
from .._config import (
    BeginOptions,
    Json,
    Limits,
    Password,
    Server,
    Settings,
    Setup,
    check_count,
    check_seconds,
    check_settings,
    for_own_connections,
    make_endpoint,
)
from .._errors import LaneError, PoolClosed, describe, describe_for_log, involves, is_only
from .._log import logger
from .._mistakes import opener
from .._supervisor import Supervisor
from .._transaction import column_names, destination, detached, freeze_row, freeze_rows
from .._values import Row, refuse_table
from .lane import Lane
from .sharding import Key, KeySharder, stable_hash
from .writer import Writer

_TURN_SECONDS = 0.001  # for which `send` may go on without letting other tasks run
_MOST_KEYS = 10_000  # whose lanes are remembered, since hashing one is a fifth of a `send`


@opener
async def open_lanes(
    dsn: str | Server,
    table: str,
    columns: Iterable[str],
    *,
    lanes: int = 2,
    batch_rows: int = 5000,
    max_delay: float = 0.05,
    schema: str | None = None,
    on_conflict: Literal["update", "ignore"] | None = None,
    conflict_columns: Iterable[str] | None = None,
    settings: Settings | None = None,
    password: Password | None = None,
    ssl: SSLContext | None = None,
    pooler: bool | None = None,
    connect_timeout: float | None = None,
    reconnect_delay: tuple[float, float] = (0.05, 5),
    setup: Setup | None = None,
    json: Json | None = None,
    grace: float = 5,
) -> AsyncIterator[Lanes]:
    """Write a stream of rows to one table, each batch in one transaction.

    A normal exit means that all rows are committed, and waits out an outage for as long as the
    caller's cancel scope allows. A block that is cancelled or raises still drains for ``grace``.
    What COPY cannot do (row-level security, a missing column) is refused at entry.

    Args:
        dsn: A connection string or a :class:`Server`, best for a writer role and the server's
            own address.
        table: The table's name: exact, with no quoting.
        columns: The columns that each row holds, in order.
        lanes: Connections that write side by side.
        batch_rows: The most rows in a batch. A lane buffers four times as many.
        max_delay: The longest that a row waits for its batch to fill.
        schema: The table's schema, if it is not on the search path.
        on_conflict: What to do with a row whose key is in the table. With ``"update"`` the last
            row sent wins, and with ``"ignore"`` the first. By default it stops the lanes.
        conflict_columns: The columns of a unique index, if the key is not the primary key. The
            index may be partial, or have them inside expressions.
        settings: As for :func:`open_pool`.
        password: As for :func:`open_pool`.
        ssl: As for :func:`open_pool`.
        pooler: As for :func:`open_pool`.
        connect_timeout: As for :func:`open_pool`.
        reconnect_delay: As for :func:`open_pool`.
        setup: As for :func:`open_pool`.
        json: As for :func:`open_pool`.
        grace: As for :func:`open_pool`, and the limit on that last drain.

    Raises:
        LaneError: After a bad row, an unknown commit, or a drain that ran out of time. It takes
            the place of the block's own exception, chained to it.
    """
    check_count("lanes", lanes)
    check_count("batch_rows", batch_rows)
    check_seconds("max_delay", max_delay, zero=True)
    into = destination(table, schema, columns)
    if not into.names:
        raise ValueError("columns: name at least one")
    if on_conflict not in (None, "update", "ignore"):
        raise ValueError(f'on_conflict must be "update" or "ignore", not {on_conflict!r}')
    key = column_names(conflict_columns)
    if conflict_columns is not None and not (on_conflict and key):
        raise ValueError("conflict_columns: name at least one, and give on_conflict too")
    upsert = Upsert(into, key, update=on_conflict == "update") if on_conflict else None
    server = for_own_connections(dsn, "open_lanes")
    defaults = Server("", size=lanes, password=password, ssl=ssl, pooler=pooler)
    endpoint = make_endpoint(server, defaults, setup, connect_timeout, json)
    limits = Limits(wait_timeout=math.inf, reconnect_delay=reconnect_delay, grace=grace)
    options = BeginOptions(check_settings(settings))
    supervisor = Supervisor("lane", [endpoint], limits)
    writer = Writer(supervisor, options, into, upsert, table)
    opened = Lanes(writer, len(into.names), [Lane(batch_rows, max_delay) for _ in range(lanes)])
    try:
        async with supervisor.running(opened._drain):
            await supervisor.require_server()
            opened._start(await writer.try_out())
            yield opened
            opened._closed = True
            await opened._drain()
    except BaseException as error:
        if opened._has_failed() and error is not opened._raised:
            opened._raise(leaving_with=error)
        raise
    if opened._has_failed():
        opened._raise()


@dataclass(frozen=True, kw_only=True)
class LaneStatistics:
    """All the lanes of one :func:`open_lanes` at one moment."""

    rows_buffered: int
    """Accepted and not yet committed."""
    rows_written: int
    """Committed."""
    batches: int
    """Transactions committed."""
    retries: int
    """Times that a batch was sent again."""
    commits_settled: int
    """COMMITs whose answer was lost, and whose outcome the server then told."""


class Lanes:
    """What :func:`open_lanes` gives.

    A ``key`` is a ``str``, ``bytes``, ``int``, ``UUID`` or a tuple of them. Rows of one key go
    through one lane, in order. Rows without a key go to the emptiest lane, or with
    ``on_conflict`` to the lane of their conflict columns. Where only the server can judge the order
    of an upsert's rows, all go through one lane. Rows are copied when they are accepted,
    and a call that raises or is cancelled has accepted nothing.
    """

    def __init__(self, writer: Writer, width: int, lanes: list[Lane]) -> None:
        self._writer = writer
        self._width = width
        self._mutable: Sequence[int] = ()
        self._sharder: KeySharder | None = None
        self._lanes = lanes
        self._scopes = [trio.CancelScope() for _ in lanes]
        self._running = 0
        self._all_stopped = trio.Event()
        self._failure: Exception | None = None
        self._closed = False
        self._raised: LaneError | None = None
        self._turn_ends = 0.0
        self._lanes_by_key: dict[str, Lane] = {}

    @enable_ki_protection
    async def send(self, row: Sequence[Any], *, key: Key | None = None) -> None:
        """Buffer one row. Waits while its lane is full."""
        lane, row = self._place(row, key)
        if monotonic() < self._turn_ends and not (self._failure or self._closed):
            await checkpoint_if_cancelled()
            if lane.accept_if_free(row):
                return
        last_turn = self._turn_ends
        await self._send({lane: [row]})
        # Of the senders that have waited together, one gets a turn. Or the turns would add up.
        if self._turn_ends == last_turn:
            self._turn_ends = monotonic() + _TURN_SECONDS

    @enable_ki_protection
    async def send_many(self, rows: Iterable[Sequence[Any]], *, key: Key | None = None) -> None:
        """Buffer all the rows or none. More than a lane holds are accepted once it is empty."""
        refuse_table(rows)
        shares: dict[Lane, list[Row]] = {}
        remaining, step = iter(rows), 100 if self._mutable else 20_000
        while True:
            some = freeze_rows(itertools.islice(remaining, step), self._width)
            for lane, share in self._shares(some, key, shares).items():
                shares.setdefault(lane, []).extend(share)
            if len(some) < step:
                return await self._send(shares)
            await checkpoint()

    @enable_ki_protection
    def send_nowait(self, row: Sequence[Any], *, key: Key | None = None) -> None:
        """Like :meth:`send`, but raise :exc:`trio.WouldBlock` instead of waiting."""
        lane, row = self._place(row, key)
        if self._closed:
            self._refuse()
        if self._failure or not lane.accept_if_free(row):
            raise trio.WouldBlock

    async def flush(self) -> None:
        """Return once all rows accepted so far are committed. Waits out an outage."""
        await checkpoint()
        await self._drain()
        if self._has_failed() and self._all_stopped.is_set():
            self._raise()

    def statistics(self) -> LaneStatistics:
        """Rows buffered now, and totals since the lanes opened."""
        return LaneStatistics(
            rows_buffered=sum(len(lane.rows) for lane in self._lanes),
            rows_written=sum(lane.written for lane in self._lanes),
            batches=sum(lane.batches for lane in self._lanes),
            retries=self._writer.retries,
            commits_settled=self._writer.supervisor.statistics().commits_settled,
        )

    def _place(self, row: Sequence[Any], key: Key | None) -> tuple[Lane, Row]:
        """A copy of one row, and its lane."""
        if type(row) is not tuple or len(row) != self._width:
            row = freeze_row(row, self._width)
        if self._mutable:
            row = detached(row, self._mutable)
        if type(key) is str and (lane := self._lanes_by_key.get(key)):
            return lane, row
        if key is not None or self._sharder is None:
            return self._lane_for(key), row
        (number,) = self._sharder.split([row])
        return self._lanes[number], row

    def _lane_for(self, key: Key | None) -> Lane:
        lanes = self._lanes
        if key is not None:
            lane = lanes[stable_hash(key) % len(lanes)]
            if type(key) is str and len(key) < 100 and len(self._lanes_by_key) < _MOST_KEYS:
                self._lanes_by_key[key] = lane
            return lane
        emptiest = lanes[0]
        for lane in lanes:
            if len(lane.rows) < len(emptiest.rows):
                emptiest = lane
        return emptiest

    def _shares(
        self, rows: list[Row], key: Key | None, begun: Iterable[Lane] = ()
    ) -> dict[Lane, list[Row]]:
        """Copies of the rows, by their lanes. A call stays with the lane that it has `begun`."""
        lanes = self._lanes
        if self._mutable:
            rows = [detached(row, self._mutable) for row in rows]
        if key is not None or self._sharder is None:
            return {next(iter(begun), None) or self._lane_for(key): rows}
        return {lanes[number]: share for number, share in self._sharder.split(rows).items()}

    async def _send(self, shares: dict[Lane, list[Row]]) -> None:
        await checkpoint()
        for lane, rows in shares.items():
            if lane.is_awaited or not lane.has_room(len(rows)):
                await self._wait_for_room(shares)
                break
        if self._failure:
            await self._all_stopped.wait()  # only then is every row's fate known
        if self._failure or self._closed:
            self._refuse()
        for lane, rows in shares.items():
            lane.accept(rows)

    async def _wait_for_room(self, shares: dict[Lane, list[Row]]) -> None:
        """Keeps its place in each lane until all have room. All take the lanes in one order."""
        with ExitStack() as places:
            for lane in filter(shares.__contains__, self._lanes):
                await lane.senders.acquire()
                places.callback(lane.senders.release)
                places.enter_context(lane.awaited())
                while not (lane.has_room(len(shares[lane])) or self._failure or self._closed):
                    lane.hurry()
                    await lane.progress.park()

    def _refuse(self) -> NoReturn:
        if self._failure:
            self._raise()
        raise trio.ClosedResourceError("lanes are usable only inside their `async with` block")

    def _start(self, mutable: Sequence[int]) -> None:
        self._mutable = mutable
        if (upsert := self._writer.upsert) is not None:
            if upsert.target.in_order:
                del self._lanes[1:], self._scopes[1:]
            self._sharder = KeySharder(upsert.target.key, len(self._lanes))
        for number, (lane, scope) in enumerate(zip(self._lanes, self._scopes, strict=True), 1):
            self._running += 1
            run = functools.partial(self._run, lane, scope)
            self._writer.supervisor.start_task(run, f"lane writer {self._writer.table} #{number}")

    @enable_ki_protection
    async def _run(self, lane: Lane, scope: trio.CancelScope) -> None:
        try:
            with scope:
                await lane.run(self._writer)
        except Exception as error:
            if self._failure is None and not isinstance(error, PoolClosed):
                self._failure = error
                why = describe_for_log(error)
                logger.error("the lanes to %s stopped: %s", self._writer.table, why)
        finally:
            for other in self._scopes:
                other.cancel()
            self._running -= 1
            if not self._running:
                self._closed = True
                self._all_stopped.set()
                for each in self._lanes:
                    each.progress.unpark_all()

    async def _drain(self) -> None:
        """Until all rows accepted so far are committed, or the lanes have stopped."""
        self._closed |= self._writer.supervisor.closing
        for lane, goal in [(lane, lane.hurry()) for lane in self._lanes]:
            while lane.written < goal and not self._all_stopped.is_set():
                await lane.progress.park()

    def _has_failed(self) -> bool:
        return any(lane.rows for lane in self._lanes)

    def _why_out_of_time(self) -> str:
        why = "the last drain ran out of time (grace)"
        if setback := next((lane.setback for lane in self._lanes if lane.setback), None):
            why += f", after an attempt had failed ({setback})"
        if refusal := self._writer.supervisor.login_failure:
            why += f", while logins were failing ({describe(refusal)})"
        return why

    def _raise(self, leaving_with: BaseException | None = None) -> NoReturn:
        uncertain: list[Row] = []
        unwritten: list[Row] = []
        for lane in self._lanes:
            uncertain += lane.rows[: lane.uncertain]
            unwritten += lane.rows[lane.uncertain :]
        why = describe(self._failure) if self._failure else self._why_out_of_time()
        error = LaneError(
            f"the lanes to {self._writer.table} stopped: {why}. {len(unwritten)} rows are in "
            f"this error's `unwritten`, and {len(uncertain)} in `uncertain`",
            unwritten,
            uncertain,
            self._writer.bad_rows.get(self._failure) if self._failure else None,
        )
        self._raised = error
        if leaving_with and not (
            is_only(leaving_with, trio.Cancelled) or involves(leaving_with, LaneError)
        ):
            raise error from leaving_with
        raise error from self._failure or leaving_with
