"""Batches that run in the background."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Hashable
from typing import TypeAlias

import trio

from .._errors import PoolClosed, describe, describe_for_log
from .._log import logger
from .._supervisor import Site, Supervisor, Turns, act_for, call_site
from .._transaction import Result

Batch: TypeAlias = Callable[[], Awaitable[list[Result]]]

MOST_UNFINISHED = 1000
_MOST_FAILURES_KEPT = 1000


class Ticket:
    """A batch that :meth:`Pool.submit` accepted. Accepted is not yet committed."""

    def __init__(self, on_read: Callable[[Ticket], object]) -> None:
        self._finished = trio.Event()
        self._results: list[Result] = []
        self._error: Exception | None = None
        self._on_read = on_read

    @property
    def done(self) -> bool:
        """Whether the batch has committed or failed."""
        return self._finished.is_set()

    async def result(self) -> list[Result]:
        """Wait for the batch's results, or raise its error. Cancelling leaves it running."""
        await self._finished.wait()
        if self._error is not None:
            self._on_read(self)
            raise self._error
        return self._results


class Submissions:
    """A task for each accepted batch, of which no more than the pool's size ask for a connection.

    The others wait their turn here, where neither `wait_timeout` nor `max_waiting` applies.
    """

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._room = Turns(MOST_UNFINISHED, None)
        self._turns = Turns(supervisor.writable_size, supervisor.limits.max_per_key)
        self._unfinished: set[Ticket] = set()
        self._unread: dict[Ticket, Exception] = {}
        self._failures_not_kept = 0

    def resized(self) -> None:
        self._turns.resize(self._supervisor.writable_size)

    @trio.lowlevel.enable_ki_protection
    async def submit(self, batch: Batch, key: Hashable = None) -> Ticket:
        self._supervisor.dispatcher.check_thread()
        free_room = await self._room.acquire(key)
        if self._supervisor.closing:
            free_room()
            raise PoolClosed("the pool has closed, so the batch was not accepted")
        ticket = Ticket(lambda read: self._unread.pop(read, None))
        self._unfinished.add(ticket)
        run = functools.partial(self._run, ticket, batch, key, call_site(), free_room)
        self._supervisor.start_task(run, "submitted batch")
        return ticket

    @trio.lowlevel.enable_ki_protection
    async def _run(
        self,
        ticket: Ticket,
        batch: Batch,
        key: Hashable,
        site: Site | None,
        free_room: Callable[[], None],
    ) -> None:
        act_for(trio.lowlevel.current_task(), site)
        try:
            end_turn = await self._turns.acquire(key)
            try:
                ticket._results = await batch()
            finally:
                end_turn()
        except Exception as error:
            self._failed(ticket, error)
        except trio.Cancelled:
            self._failed(ticket, PoolClosed("the pool closed first: this batch is not committed"))
            raise
        finally:
            self._unfinished.remove(ticket)
            free_room()
            ticket._finished.set()

    def _failed(self, ticket: Ticket, error: Exception) -> None:
        ticket._error = error
        if len(self._unread) < _MOST_FAILURES_KEPT:
            self._unread[ticket] = error
        else:
            self._failures_not_kept += 1

    async def all_finished(self) -> None:
        for ticket in list(self._unfinished):
            await ticket._finished.wait()

    def report(self, leaving_with: BaseException | None) -> None:
        """Raise the failures that nobody read; or tell of them, if the block itself failed."""
        if not self._unread:
            return
        errors = list(self._unread.values())
        summary = f"{len(errors)} submitted batches failed, and nobody read their tickets"
        if self._failures_not_kept:
            summary += f"; {self._failures_not_kept} more failed, read or not"
        if leaving_with is not None:
            logger.error("%s; the first: %s", summary, describe_for_log(errors[0]))
            leaving_with.add_note(f"{summary}; the first: {describe(errors[0])}")
        elif len(errors) == 1:
            errors[0].add_note("from a submitted batch whose ticket nobody read")
            raise errors[0]
        else:
            raise ExceptionGroup(summary, errors)
