"""Logging in at one address: TLS or not, the password, and what the server turns out to be."""

import functools
import re
import ssl
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

import asyncpg
import trio

from ..._config import BeginOptions, Endpoint
from ..._errors import ConnectionLost, describe
from ..._prepared import Databases
from ..._protocol import messages
from .. import flights
from ..baseline import Baseline
from ..catalog import join_database
from ..ending import clean_up
from ..query import execute
from ..server_info import ServerInfo, identify
from ..session import Session
from ..transport import Poller, Route, dial
from .asyncio_host import LoginCodec
from .event_triggers import refuse_state_from_login_triggers
from .pooler import PresetRole, bare_startup, check_presets, split_settings
from .scram import Scram, Untrusted
from .setup import run_setup

Finish: TypeAlias = Callable[[Session], Awaitable[None]]  # the caller's own last step

_GOODBYE_SECONDS = 0.25


class Unsuitable(Exception):
    """The server answered, but is not the kind that is wanted."""

    def __init__(self, mismatch: str, server: ServerInfo) -> None:
        super().__init__(mismatch)
        self.server = server


@dataclass(frozen=True)
class Login:
    session: Session
    server: ServerInfo
    accepted_as: str  # the target_session_attrs that it met
    place: Route  # the host and address, apart from TLS

    def silent_for(self) -> float:
        return self.session.stream.silent_for()


class Attempt:
    def __init__(
        self,
        endpoint: Endpoint,
        poller: Poller,
        databases: Databases | None,  # None for a visit, like `finish`
        password: str | None,
        attrs: str,
        finish: Finish | None,  # None for a visit, which only learns what the server is
    ) -> None:
        self._endpoint = endpoint
        self._poller = poller
        self._databases = databases
        self._password = password
        self._attrs = attrs
        self._finish = finish
        self._used_tls = False
        self._bare = endpoint.pooler is True  # log in without what each transaction applies

    async def run(self, plain: Route) -> Login:
        first, *other = self._routes(plain)
        try:
            return await self._over(first)
        except PresetRole:
            # That session has ended; unless a connect_query set it, so has the role.
            other = [first]
        except (ssl.SSLError, ConnectionLost) as error:
            # As in libpq, `prefer` and `allow` try the other way when this one is not admitted.
            cause = root_cause(error)
            not_admitted = (
                isinstance(cause, ssl.SSLError) and not rejects_our_certificate(cause)
            ) or type(cause) is asyncpg.InvalidAuthorizationSpecificationError
            if not (other and not_admitted and (self._used_tls or first.tls is None)):
                raise
        return await self._over(other[0])

    def _routes(self, plain: Route) -> Iterator[Route]:
        tls = self._endpoint.target.tls
        mode = "require" if self._endpoint.ssl else tls.mode
        if self._endpoint.target.channel_binding == "require":
            if plain.host.is_socket or mode == "disable":
                raise Untrusted("channel_binding is require, but this connection has no TLS")
            mode = "require"
        if plain.host.is_socket or mode in ("disable", "allow"):
            yield plain
        if not plain.host.is_socket and mode != "disable":
            optional = mode in ("allow", "prefer")
            yield replace(plain, tls=self._context, tls_optional=optional, tls_direct=tls.direct)
            if mode == "prefer":
                yield plain

    async def _context(self) -> ssl.SSLContext:
        """Built once a login, so that renewed certificates are read, and kept for cancelling."""
        if not self._used_tls:
            self._tls_context = self._endpoint.ssl or await trio.to_thread.run_sync(
                self._endpoint.target.tls.context, abandon_on_cancel=True
            )
            self._used_tls = True
        return self._tls_context

    async def _over(self, route: Route) -> Login:
        try:
            return await self._log_in(route)
        except ConnectionLost as error:
            if self._bare or "unsupported startup parameter" not in str(error):
                raise
        self._bare = True
        return await self._log_in(route)

    async def _log_in(self, route: Route) -> Login:
        target, password = self._endpoint.target, self._password
        if self._bare:
            target = replace(target, startup=bare_startup(target.startup))
        if password is None:
            password = target.password_for(route.host)
        sock, tls = await dial(route)
        # A cancel request goes the way that the session went.
        route = replace(route, tls=route.tls if tls else None, tls_optional=False)
        codec = LoginCodec()
        session = Session(sock, tls, route, self._poller, codec)
        scram = Scram(target, password or "", tls.certificate if tls else None)
        reported: dict[str, str] = {}
        try:
            authenticate = functools.partial(_authenticate, session, scram, reported)
            await codec.connect(target, route.host, password, authenticate)
            return await self._establish(session, await identify(session, reported))
        except BaseException as error:
            if (
                isinstance(wrong := root_cause(error), asyncpg.InvalidPasswordError)
                and not password
            ):
                wrong.args = (f"{describe(wrong)}, since no password was given",)
            # Briefly, also when cancelled, so that the server has ended the session by then.
            with trio.move_on_after(
                _GOODBYE_SECONDS * bool(session.stream.cancel_key), shield=True
            ):
                await session.aclose()
            raise

    async def _establish(self, session: Session, server: ServerInfo) -> Login:
        endpoint = self._endpoint
        if mismatch := server.mismatch(self._attrs):
            raise Unsuitable(mismatch, server)
        stream = session.stream
        login = Login(
            session, server, self._attrs, replace(stream.route, tls=None, tls_direct=False)
        )
        if self._finish is None or self._databases is None:
            return login
        pooled = server.behind_pooler if endpoint.pooler is None else endpoint.pooler
        tracked: dict[str, str] = {}
        settings: dict[str, str] = {}
        shared = pooled or server.behind_pooler or self._bare
        stream.orders_cancels = not shared or server.proxy.orders_cancels
        stream.confirms_cancels = not shared or server.proxy.confirms_cancels
        if server.proxy.dedicates_session:
            pooled, shared = True, self._bare  # Pgpool-II's reset drops prepared statements
        await refuse_state_from_login_triggers(session, is_shared=shared or pooled)
        asked = endpoint.target.settings() if shared else {}
        if shared:
            tracked, settings = split_settings(asked, session)
            await check_presets(session, [*tracked, *settings])
        statements, probe = await join_database(session, self._databases, pooled=pooled)
        baseline = Baseline(pooled, shared, server.proxy, server.has_role, tracked, settings)
        session.establish(baseline, statements, probe)
        if not pooled:
            await session.ask(flights.prepare_commands(session.commands))
        if asked or not stream.orders_cancels:
            # A rehearsal. A bad setting fails here, as at a direct login, and so does a proxy
            # that cannot carry a transaction and its reset. The reset also sets the tracked.
            session.begin(BeginOptions({}), None)
            await execute(session, "SELECT")
            await clean_up(session)
        await run_setup(session, endpoint)
        await self._finish(session)
        return login


async def _authenticate(session: Session, scram: Scram, reported: dict[str, str]) -> None:
    """Carry messages between the server and whoever knows its method: scramp or asyncpg."""
    codec, stream = session.codec, session.stream
    reply = session.send(flights.start_login(codec.take_output()))
    while True:
        if not reply.kept:
            await stream.wait(reply)
        output = b""
        while reply.kept:
            whole = reply.kept.pop(0)
            if whole.startswith(b"R") and (answer := await scram.answer(whole)) is not None:
                output += answer
                continue
            if whole.startswith(b"K"):
                stream.cancel_key = whole[5:]
            elif whole.startswith(b"S"):
                name, _, value = whole[5:-1].decode(errors="replace").partition("\0")
                reported[name] = value
            codec.feed(whole)
            if codec.reply.finished:  # asyncpg refuses the method
                return None
        if reply.settled:
            stream.check(reply)
            scram.check_finished()
            return codec.feed(messages.READY)
        session.send(flights.go_on_with_login(output + codec.take_output()))


def root_cause(error: BaseException) -> BaseException:
    return error.__cause__ if isinstance(error, ConnectionLost) and error.__cause__ else error


def rejects_our_certificate(error: BaseException) -> bool:
    reason = getattr(error, "reason", None) if isinstance(error, ssl.SSLError) else None
    return re.search("ALERT_.*(CERTIFICATE|UNKNOWN_CA)", reason or "") is not None
