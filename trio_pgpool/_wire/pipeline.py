"""Many executions in few round trips: `executemany` and batches."""

from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, TypeAlias

import asyncpg
from trio.lowlevel import checkpoint

from .._prepared import PreparedStatement, raise_if_stale
from .._protocol import Column, messages
from .._steps import BYTES_PER_STEP
from . import flights
from .codec import Notice
from .leftovers import session_state_refused
from .notices import Notices
from .prepare import prepare, remembered
from .results import RawResult, split_results
from .session import Session
from .single_read import ending_for_read, is_pure, raise_if_not_committed
from .types import decode, decode_at_once

# A flight is sent once it reaches either size: this bounds memory, and the time that other
# tasks wait while we encode.
_MOST_BYTES = 256 * 1024
_MOST_EXECUTIONS = 500

OnResult: TypeAlias = Callable[[list[Any], str, list[Notice], tuple[Column, ...]], None]


class Pipeline:
    def __init__(self, session: Session, on_result: OnResult | None) -> None:
        self._session = session
        self._on_result = on_result
        self._parts: list[bytes | memoryview] = []
        self._size = 0
        self._queued: list[PreparedStatement] = []
        self._rechecks: dict[PreparedStatement, bytes] = {}  # what this flight has in front of each
        self._discards_next = False  # the plans, since the last statement may change the tenant
        self._after_discard: set[int] = set()  # positions in `_queued`

    async def add(
        self, sql: str, args: Sequence[Any], record_class: type | None
    ) -> PreparedStatement:
        self._discards_next = self._session.statements.setting_has_changed
        if (statement := remembered(self._session, sql, record_class)) is not None:
            return await self.repeat(statement, args, record_class)
        await self.flush()  # the statement may depend on those before it
        statement = await prepare(self._session, sql, record_class)
        self._queue(statement, args)
        return statement

    async def add_batch(self, statements: Sequence[tuple[str, Sequence[Any]]]) -> None:
        current = self._session.current
        current.is_batch = len(statements) > 1
        commands = set()
        for sql, args in statements:
            commands.add((await self.add(sql, args, None)).traits.only_sets_state)
        only_sets_state = commands and None not in commands
        if only_sets_state and current.is_single_call and current.options.virtual is None:
            raise session_state_refused(min(filter(None, commands)))

    async def repeat(
        self, statement: PreparedStatement, args: Sequence[Any], record_class: type | None
    ) -> PreparedStatement:
        """Like `add`, for the statement that it gave."""
        if len(self._queued) >= _MOST_EXECUTIONS or self._size >= _MOST_BYTES:
            await self.flush()
        try:
            self._queue(statement, args)
        except asyncpg.DataError:
            pass  # perhaps the argument misfits only the types from before a migration
        else:
            return statement
        # Nothing queued is sent for this, so a bad argument does the same with or without memory.
        fresh = await prepare(self._session, statement.sql, record_class, keep=False)
        if fresh.described != statement.described:
            self._session.statements.database.forget()
        self._queue(fresh, args)
        return fresh

    async def flush(self, is_last: bool = False) -> None:
        """With `is_last`, nothing follows in the transaction, which may have ended on return."""
        queued, rechecks, after_discard = self._queued, self._rechecks, self._after_discard
        if not queued:
            return
        session, request = self._session, b"".join(self._parts)
        self._parts, self._size, self._queued, self._rechecks = [], 0, [], {}
        self._after_discard = set()
        ending = ending_for_read(session) if is_last and all(map(is_pure, queued)) else b""
        closes = session.statements.take_closes({statement.name for statement in queued})
        preamble, sent_at = closes + session.take_preamble(False), monotonic()
        reply = session.send(flights.executions(preamble, request, bool(self._on_result), ending))
        await session.stream.wait(reply)
        if not reply.status:
            raise session.error()
        results = split_results(reply.kept, preamble, len(queued), after_discard)
        for statement, result in zip(queued, results, strict=False):
            if result.described:
                statement.confirm(result.described)
                if rechecks[statement] is statement.reparse:
                    session.statements.parsed(statement, sent_at)
        if reply.error and any(statement.has_records for statement in queued):
            self._on_result = None  # their types can no longer be looked up
        if reply.error and len(results) > len(queued):  # from what followed them
            error = messages.read_error(reply.error)
            raise_if_not_committed(error, queued)
            raise error
        decoded = 0
        for statement, result in zip(queued, results, strict=False):
            if result.tag is None:
                result.note_notices(session.codec)
                error = messages.read_error(reply.error, statement.sql)
                raise_if_stale(error, trusted=statement not in rechecks)
                raise error
            if (on_result := self._on_result) is None:
                continue
            if (rows := decode_at_once(session, statement, result.pieces)) is None:
                await self._deliver(on_result, statement, result)
                if (decoded := decoded + sum(map(len, result.pieces))) >= BYTES_PER_STEP:
                    decoded = 0
                    await checkpoint()
            else:
                on_result(rows, result.tag, [], statement.description.columns)

    async def _deliver(
        self, on_result: OnResult, statement: PreparedStatement, result: RawResult
    ) -> None:
        session, codec, notices = self._session, self._session.codec, Notices()
        on_notice = codec.on_notice

        def note(notice: Notice) -> None:
            notices.add(notice)
            if on_notice is not None:
                on_notice(notice)

        codec.on_notice = note
        try:
            rows = await decode(session, statement, result.pieces)
        finally:
            codec.on_notice = on_notice
        on_result(rows, result.tag or "", notices, statement.description.columns)

    def _queue(self, statement: PreparedStatement, args: Sequence[Any]) -> None:
        session = self._session
        bound = session.codec.encode(statement.coder, args)
        if (leftovers := session.current.leftovers) is not None:
            leftovers.note_arguments(args)
        if discards := self._discards_next:
            self._parts.append(session.commands.discard_plans)
            self._after_discard.add(len(self._queued))
            self._discards_next = False
        # The unnamed statement lasts only until the next Parse without a name.
        is_ready = (
            statement in self._rechecks
            and (statement.name or (self._queued[-1] is statement and not discards))
            and not statement.traits.needs_custom_plan
        )
        converted = session.codec.converted
        if not is_ready and (recheck := session.statements.recheck(statement, converted=converted)):
            self._parts.append(recheck)
            self._rechecks[statement] = recheck
        self._parts.append(bound)
        self._size += len(bound)
        self._queued.append(statement)
