"""The notices of a transaction or a statement, of which a noisy function could send any number."""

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
