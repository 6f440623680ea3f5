"""One task that watches all of a supervisor's sockets, whether idle or busy."""

import os
import select
import selectors
import socket
import weakref
from collections.abc import Callable
from typing import NoReturn, Protocol

import trio

from .._fork import tell_of_forks

_TICK_SECONDS = 0.25


class Watched(Protocol):
    def read(self) -> None: ...
    def flush(self) -> None: ...
    def close(self) -> None: ...


class Poller:
    """Trio waits on our selector, so a turn costs one task switch however many replies came.

    A reader task per socket would pay that switch, and a system call, for every reply. The selector
    is only for sleeping: `poll` tells the same with far less Python for each ready socket.
    """

    def __init__(self, connections: int) -> None:
        self.connections = connections
        self._selector = selectors.DefaultSelector()
        self._poll = select.poll()
        self._owners: dict[int, Watched] = {}
        self._adopted: dict[Watched, None] = {}
        self._on_tick: dict[Callable[[], None], None] = {}
        self._until_tick = trio.CancelScope()
        self._sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._is_inherited = False
        tell_of_forks(self)

    def forked(self) -> None:
        """In a child process: let go of all that is shared with the parent, and send nothing.

        The child may still unwind the block that opened the pool. Its goodbyes, rollbacks and
        cancel requests would reach the parent's sessions. Merely by keeping a socket open, it would
        also keep a dead parent's transaction and locks alive.
        """
        self._is_inherited = True
        for sock in list(self._sockets):
            _disconnect(sock)
        # A child shares an epoll with its parent, but inherits no kqueue.
        if hasattr(select, "epoll") and self._selector.get_map() is not None:
            with selectors.DefaultSelector() as own:
                os.dup2(own.fileno(), self._selector.fileno(), inheritable=False)

    def expect_connections(self, count: int) -> None:
        self.connections = max(self.connections, count)

    def call_at_tick(self, function: Callable[[], None]) -> None:
        """Within a tick. An idle pool sets no timer, which a test's mock clock would stop at."""
        if not self._on_tick:
            self._until_tick.deadline = trio.current_time() + _TICK_SECONDS
        self._on_tick[function] = None

    def cancel_call(self, function: Callable[[], None]) -> None:
        self._on_tick.pop(function, None)

    def adopt(self, owner: Watched) -> None:
        """See to it that this is closed in the end, though no task may be left to do so."""
        self._adopted[owner] = None
        if len(self._adopted) > 2 * self.connections + 8:
            next(iter(self._adopted)).close()

    def disown(self, owner: Watched) -> None:
        del self._adopted[owner]

    def watch(self, sock: socket.socket, owner: Watched, *, read: bool, write: bool) -> None:
        self._sockets.add(sock)
        if self._is_inherited:
            _disconnect(sock)
        if self._owners.pop(descriptor := sock.fileno(), None) is not None:
            self._selector.unregister(descriptor)
            self._poll.unregister(descriptor)
        for_selector = for_poll = 0
        if read:
            for_selector, for_poll = selectors.EVENT_READ, select.POLLIN
        if write:
            for_selector, for_poll = for_selector | selectors.EVENT_WRITE, for_poll | select.POLLOUT
        if read or write:
            self._owners[descriptor] = owner
            self._selector.register(descriptor, for_selector)
            self._poll.register(descriptor, for_poll)

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> NoReturn:
        poll, owners, writable = self._poll.poll, self._owners, select.POLLOUT
        while True:
            with self._until_tick:
                ready: list[tuple[int, int]] = []
                while True:
                    # While replies come several at a time, more have probably come meanwhile, and
                    # a checkpoint costs less than a wait. Either lets the woken tasks run.
                    if len(ready) > 1:
                        await trio.lowlevel.checkpoint()
                        ready = poll(0)
                    else:
                        await trio.lowlevel.wait_readable(self._selector.fileno())
                        ready = poll(0)
                    for descriptor, events in ready:
                        if (owner := owners.get(descriptor)) is None:
                            continue  # one before it has closed it
                        if events != writable:  # data, or news of an error
                            owner.read()
                        if events & writable and descriptor in owners:
                            owner.flush()
            due, self._on_tick, self._until_tick = self._on_tick, {}, trio.CancelScope()
            for function in due:
                function()

    def close(self) -> None:
        for owner in list(self._adopted):
            owner.close()
        trio.lowlevel.notify_closing(self._selector.fileno())
        self._selector.close()


def _disconnect(sock: socket.socket) -> None:
    """Put a socket that leads nowhere in its place, so that each use fails as on a lost link."""
    if sock.fileno() != -1:
        with socket.socket(socket.AF_UNIX) as unconnected:
            os.dup2(unconnected.fileno(), sock.fileno(), inheritable=False)
