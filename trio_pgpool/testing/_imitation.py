"""The far side of a fault proxy that imitates a hosted proxy, or a transaction pooler.

Both give each client a made-up key, so they translate its cancel requests. Neither knows a
password: each client logs in on a new server session, which a pooler then adds to those it shares.
"""

import secrets
from collections import defaultdict
from typing import Literal, TypeAlias

import trio

from ._backends import Backend, Peer, Pool, until_hang_up
from ._framing import CANCEL_HEAD, login_of
from ._quirks import Quirk, has_long_nonce, hide_missing_database

Kind: TypeAlias = Literal["proxy", "pooler"]

# Hosted proxies report parameters of their own, which is one way to tell them from PgBouncer.
_OWN_PARAMETER = b"S\0\0\0\x15imitation.id\0one\0"
_IDLE = b"Z\0\0\0\5I"


class _Client(Peer):
    def __init__(
        self, stream: trio.SocketStream, backend: Backend, kind: Kind, quirks: frozenset[Quirk]
    ) -> None:
        super().__init__(stream)
        self.backend: Backend | None = backend
        self.last_backend = backend
        self._shares_sessions = kind == "pooler"
        self._quirks = quirks
        # Only a plain proxy may send a request before the one ahead of it has been answered.
        self._in_step = self._shares_sessions or bool(quirks)
        self._definitions: dict[bytes, bytes] = {}
        self._asked = trio.Event()
        self._answered = trio.Event()
        self._open_copies = 0
        self._is_simple_query = False  # the latest request, as opposed to one that ends in a Sync

    async def log_in(self, opening: bytes) -> bytes:
        """Relay up to the first ReadyForQuery. Returns the key that the client was given."""
        backend, key = self.last_backend, b""
        await backend.stream.send_all(opening)
        while True:
            messages = await backend.receive(up_to=b"RZ")
            for index, message in enumerate(messages):
                if message.startswith(b"K"):
                    backend.key = message[5:]
                    # A positive number above any real process id.
                    key = b"\x7f" + secrets.token_bytes(len(backend.key) - 1)
                    messages[index] = _OWN_PARAMETER + message[:5] + key
                elif "hides_missing_database" in self._quirks:
                    messages[index] = hide_missing_database(message, opening)
            await self.stream.send_all(b"".join(messages))
            if messages[-1].startswith(b"Z"):
                return key
            # Every authentication message wants an answer, but for Ok and SASLFinal.
            if messages[-1].startswith(b"R") and int.from_bytes(messages[-1][5:9]) not in (0, 12):
                answer = b"".join(await self.receive(up_to=b"p"))
                if "refuses_long_nonce" in self._quirks and has_long_nonce(answer):
                    raise EOFError
                await backend.stream.send_all(answer)

    async def relay(self, pool: Pool | None) -> None:
        """Until either side hangs up. With a pool, take a session whenever one is needed."""
        async with trio.open_nursery() as nursery:
            if self.backend:
                nursery.start_soon(self._relay_replies, self.backend, pool, nursery.cancel_scope)
            with until_hang_up():
                while True:
                    messages = await self.receive(up_to=b"QSXcf")
                    if pool and messages[-1].startswith(b"X"):
                        break
                    if pool and self.backend is None:
                        self.backend = self.last_backend = pool.take(self)
                        nursery.start_soon(
                            self._relay_replies, self.backend, pool, nursery.cancel_scope
                        )
                    await self._forward(messages)
            if pool is None and self.backend:
                self._asked.set()
                with until_hang_up():  # the client may be waiting to see the session end
                    await self.backend.stream.send_eof()
            else:
                nursery.cancel_scope.cancel()

    async def _forward(self, messages: list[bytes]) -> None:
        assert self.backend
        self._answered = answered = trio.Event()
        self._asked.set()
        last = messages[-1][:1]
        is_answered = last in b"QS"
        if is_answered:
            self._is_simple_query = last == b"Q"
        elif last in b"cf":
            is_answered = self._is_simple_query and self._open_copies > 0
            self._open_copies -= 1
        await self.backend.send_requests(messages, self._definitions)
        # The rest of the client's write waits, and may go to another session. During a COPY the
        # server answers no Sync.
        if self._in_step and is_answered and self._open_copies <= 0:
            await answered.wait()

    async def _relay_replies(
        self, backend: Backend, pool: Pool | None, scope: trio.CancelScope
    ) -> None:
        with until_hang_up():
            while True:
                if "defers_notifications" in self._quirks:
                    await self._asked.wait()
                if not (messages := await backend.receive_replies()):
                    continue
                if messages[-1].startswith(b"Z"):
                    self._asked = trio.Event()
                await self.stream.send_all(b"".join(messages))
                if messages[-1].startswith(b"G"):
                    self._open_copies += 1
                    if self._open_copies > 0:
                        self._answered.set()
                elif messages[-1].startswith(b"Z"):
                    self._open_copies = 0
                    self._answered.set()
                    is_free = messages[-1] == _IDLE and not backend.is_pinned
                    if pool and self._shares_sessions and is_free:
                        self.backend = None
                        pool.free.append(backend)
                        return
        scope.cancel()


class Imitation:
    def __init__(self, kind: Kind, quirks: frozenset[Quirk]) -> None:
        self._kind = kind
        self._quirks = quirks
        self._clients: dict[bytes, _Client] = {}
        self._pools: defaultdict[tuple[object, ...], Pool] = defaultdict(Pool)

    def translate(self, request: bytes, *, in_tls: bool) -> bytes | None:
        """The cancel request for the session that the sender holds at this moment, if any."""
        quirks, client = self._quirks, self._clients.get(request[CANCEL_HEAD:])
        if not client or "drops_cancels" in quirks or (in_tls and "drops_tls_cancels" in quirks):
            return None
        if "late_cancels" in quirks and not (client.backend and client.backend.is_busy):
            client.last_backend.cancels_next_statement = True
            return None
        return request[:CANCEL_HEAD] + client.backend.key if client.backend else None

    async def serve(
        self, near: trio.SocketStream, far: trio.SocketStream, place: object, later: trio.Nursery
    ) -> None:
        """Stand between a client and its new server connection, and close both.

        `later` takes the work that outlasts the client.
        """
        backend = Backend(far, self._quirks)
        client, key, pool = _Client(near, backend, self._kind, self._quirks), b"", None
        reuses_sessions = "reuses_sessions" in self._quirks
        try:
            with until_hang_up():
                opening = await client.receive_opening()
                key = await client.log_in(opening)
                self._clients[key] = client
                if self._kind == "pooler" or reuses_sessions:
                    pool = self._pools[place, *login_of(opening)]
                    pool.clients.add(client)
                    client.backend, backend.last_client = None, client
                    pool.add(backend)
                await client.relay(pool)
        finally:
            self._clients.pop(key, None)
            if pool:
                pool.clients.remove(client)
            if client.backend and pool and reuses_sessions:
                later.start_soon(pool.reclaim, client.backend)
            elif client.backend:
                client.backend.close()
            client.close()

    def close(self) -> None:
        for pool in self._pools.values():
            while pool.free:
                pool.free.pop().close()
