"""One lane: a bounded buffer of rows, and the task that writes it out in batches."""

import contextlib
from collections.abc import Iterator
from typing import NoReturn

import trio

from .._errors import CommitUnknown
from .._values import Row
from .writer import Writer


class Lane:
    """Rows stay in the buffer until they are committed, so a failure never has to put any back."""

    def __init__(self, batch_rows: int, max_delay: float) -> None:
        self.rows: list[Row] = []
        self.capacity = 4 * batch_rows
        self.written = 0
        self.batches = 0
        self.uncertain = 0  # rows at the front whose COMMIT got no answer
        self.setback: str | None = None  # why the batch at the front has had to be sent again
        self.senders = trio.StrictFIFOLock()  # those that found no room
        self.is_awaited = False  # the first of them waits for it, and must not be overtaken
        self.progress = trio.lowlevel.ParkingLot()
        self._batch_rows = batch_rows
        self._max_delay = max_delay
        self._hurry_until = 0  # write at once, until this many rows are written
        self._oldest_at = 0.0
        self._waiting = trio.CancelScope()

    def has_room(self, count: int) -> bool:
        return not self.rows or len(self.rows) + count <= self.capacity

    def accept_if_free(self, row: Row) -> bool:
        """False if it must wait for room, or for its turn."""
        count = len(self.rows)
        if count >= self.capacity or self.is_awaited:
            return False
        if count and count + 1 != self._batch_rows:  # so nobody has to be woken
            self.rows.append(row)
        else:
            self.accept([row])
        return True

    def accept(self, rows: list[Row]) -> None:
        before = len(self.rows)
        self.rows.extend(rows)
        if not before:
            self._oldest_at = trio.current_time()
        if not before or before < self._batch_rows <= len(self.rows):
            self._waiting.cancel()

    @contextlib.contextmanager
    def awaited(self) -> Iterator[None]:
        self.is_awaited = True
        try:
            yield
        finally:
            self.is_awaited = False

    def hurry(self) -> int:
        """Write all rows now here without delay. Gives what `written` will be by then."""
        self._hurry_until = self.written + len(self.rows)
        self._waiting.cancel()
        return self._hurry_until

    async def run(self, writer: Writer) -> NoReturn:
        while True:
            await self._until_due()
            batch = self.rows[: min(self._batch_rows, writer.most_rows)]
            # Rows behind a partial batch arrive after this moment; behind a full one, some
            # may be older, and keep the earlier time.
            if len(batch) == len(self.rows):
                self._oldest_at = trio.current_time()
            try:
                if not await writer.write(batch, self._note_setback):
                    # It must go in smaller batches, which are all due now.
                    self._hurry_until = max(self._hurry_until, self.written + len(batch))
                    continue
            except CommitUnknown:
                self.uncertain = len(batch)
                raise
            del self.rows[: len(batch)]
            self.setback = None
            self.written += len(batch)
            self.batches += 1
            self.progress.unpark_all()

    def _note_setback(self, why: str) -> None:
        self.setback = why

    async def _until_due(self) -> None:
        while len(self.rows) < self._batch_rows and self.written >= self._hurry_until:
            with trio.CancelScope() as self._waiting:
                if not self.rows:
                    await trio.sleep_forever()
                await trio.sleep_until(self._oldest_at + self._max_delay)
                return
