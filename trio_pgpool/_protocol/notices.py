"""The notices of a transaction or a batch, of which a noisy function could send any number."""

from collections import deque
from typing import TypeAlias

import asyncpg

Notice: TypeAlias = asyncpg.PostgresLogMessage

MOST_KEPT = 10_000


class Notices(list[Notice]):
    dropped = 0

    def add(self, notice: Notice) -> None:
        self.append(notice)
        if len(self) > MOST_KEPT:
            del self[0]
            self.dropped += 1


class BatchNotices:
    """Bounds the notices of a batch's statements together. Each statement keeps its last one."""

    def __init__(self) -> None:
        # For each notice that may be dropped, oldest first, the list that holds it.
        self._owners: deque[list[Notice]] = deque()

    def add(self, of_statement: list[Notice], notice: Notice) -> None:
        if of_statement:
            self._owners.append(of_statement)
            if len(self._owners) >= MOST_KEPT:
                del self._owners.popleft()[0]
        of_statement.append(notice)
