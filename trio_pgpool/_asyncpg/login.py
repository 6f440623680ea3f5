"""Runs `asyncpg.connect`, the one call of asyncpg's that needs a real asyncio task."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import asyncpg

from .._config import Host, Target
from .protocol import Protocol
from .trio_asyncio_loop import new_loop


class _Connection(asyncpg.Connection):
    def __del__(self) -> None:
        """The socket is not asyncpg's to close or warn about."""


async def connect(
    target: Target,
    host: Host,
    password: str | None,
    authenticate: Callable[[Protocol], Awaitable[None]],
) -> Protocol:
    """`authenticate` carries the login's messages between the server and the protocol."""
    protocol = _LoginProtocol()
    await protocol.connect(target, host, password, authenticate)
    return protocol


class _LoginProtocol(Protocol):
    """One that `asyncpg.connect` can take for a loop.

    The asyncio task does no I/O. It stops inside `create_connection` while Trio code talks to
    the server, so a cancellation never has to cross from one library into the other.
    """

    async def connect(
        self,
        target: Target,
        host: Host,
        password: str | None,
        authenticate: Callable[[Protocol], Awaitable[None]],
    ) -> None:
        loop = new_loop()
        self._authenticated: asyncio.Future[None] = loop.create_future()
        # Every argument that asyncpg would look up in the environment or a file is given.
        task = loop.create_task(
            asyncpg.connect(  # type: ignore[call-overload]
                host=host.name,
                port=host.port,
                user=target.user,
                password=password or "",
                database=target.database,
                ssl=False,
                direct_tls=False,
                target_session_attrs="any",
                # As the server spells it, or PgBouncer sets it anew before each transaction.
                server_settings={**target.startup, "client_encoding": "UTF8"},
                statement_cache_size=0,
                max_cached_statement_lifetime=0,
                timeout=None,
                connection_class=_Connection,
                loop=self,
            )
        )
        try:
            await loop.run_until_blocked()
            if not task.done():
                await authenticate(self)
        finally:
            self.end_login()
            self._authenticated.set_result(None)
            await loop.run_until_blocked()
            loop.close()
            task.exception()  # seen, even if we are leaving with another
        self.keep(task.result())

    async def create_connection(self, factory: Callable[[], Any], *address: object) -> Any:
        if self._authenticated.done():
            raise ConnectionAbortedError
        self.attach(protocol := factory())
        await self._authenticated
        return self, protocol

    create_unix_connection = create_connection
