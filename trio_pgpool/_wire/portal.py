"""A statement whose rows are read a page at a time."""

from collections.abc import Sequence
from typing import Any

from .._prepared import PreparedStatement
from .._protocol import Column, messages
from . import flights
from .prepare import prepare
from .results import split_results
from .session import Session
from .types import decode


class Portal:
    """The protocol's own cursor. Unlike DECLARE, it takes any statement, as the user wrote it.

    It lives until its transaction ends, and for that long a pooler keeps us on one session.
    """

    def __init__(self, name: str, sql: str, args: Sequence[Any], record_class: type | None) -> None:
        self.columns: tuple[Column, ...] = ()
        self.lost_a_page = False
        self._name, self._sql, self._args, self._record_class = name, sql, args, record_class
        self._statement: PreparedStatement | None = None

    async def next_page(self, session: Session, size: int) -> list[Any]:
        size = min(size, 2**31 - 1)
        if (statement := self._statement) is None:
            statement = await prepare(session, self._sql, self._record_class, keep=False)
            session.codec.bind(statement.coder, self._args, size, self._name)
            request = statement.reparse + session.codec.take_output()[: -len(messages.SYNC)]
        else:
            request = messages.execute(self._name, size)
        preamble = session.take_preamble(False)
        self.lost_a_page = True
        reply = session.send(flights.executions(preamble, request, with_rows=True))
        await session.stream.wait(reply)
        result = split_results(reply.kept, preamble)[0]
        if reply.status:
            statement.confirm(result.described)
        if reply.error:
            result.note_notices(session.codec)
        session.stream.check(reply, self._sql)
        self._statement, self.columns = statement, statement.description.columns
        rows = await decode(session, statement, result.pieces)
        self.lost_a_page = False
        return rows

    def close(self, session: Session) -> None:
        """With the next flight. Pgpool-II ends a session that closes one that was never made."""
        if self._statement is not None:
            session.current.close_cursor(self._name)
