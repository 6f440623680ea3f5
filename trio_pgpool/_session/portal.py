"""A statement whose rows are read a page at a time."""

from collections.abc import Sequence
from typing import Any

from .._prepared import PreparedStatement
from .._protocol import Column, messages
from .execution import Execution
from .session import Session


class _Page(Execution):
    def __init__(self, portal: str, size: int) -> None:
        self.portal, self.execute = portal.encode(), messages.execute(portal, min(size, 2**31 - 1))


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
        page, executions = _Page(self._name, size), session.executions
        try:
            if self._statement is None:
                outcomes = await page.run(session, [(self._sql, self._args)], self._record_class)
            else:
                outcomes = await page.resume(session, self._statement)
        except BaseException:
            self.lost_a_page = session.executions != executions
            raise
        ((rows, _, self._statement, _),) = outcomes
        self.columns = self._statement.description.columns
        return rows

    def close(self, session: Session) -> None:
        """With the next flight. Pgpool-II ends a session that closes one that was never made."""
        if self._statement is not None:
            session.current.close_cursor(self._name)
