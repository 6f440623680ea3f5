"""Logging in at one address: TLS or not, the password, and what the server turns out to be."""

import functools
import re
import ssl
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

import asyncpg
import trio

from .. import _asyncpg
from .._config import BeginOptions, Endpoint
from .._errors import ConnectionLost, describe
from .._prepared import Databases
from .._protocol import Flight
from .._routes import LoginState, Route, SessionPooler
from .._session import Session, clean_up, join_database, run_script
from .._threads import in_thread
from .._transport import Address, Poller, dial
from .event_triggers import refuse_state_from_login_triggers
from .pooler import PresetRole, bare_startup, check_presets, refuse_statement_cache, split_settings
from .scram import Scram, Untrusted
from .server_info import ServerInfo, identify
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
    place: Address  # the host and address, apart from TLS
    # Goes in front of a question that another client's role could make fail. A visit has none.
    clean_start: bytes = b""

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
        admit: Callable[[ServerInfo], None],  # called once it is known; may raise `Unsuitable`
    ) -> None:
        self._admit = admit
        self._endpoint = endpoint
        self._poller = poller
        self._databases = databases
        self._password = password
        self._attrs = attrs
        self._finish = finish
        self._used_tls = False
        self._bare = endpoint.pooler is True  # log in without what each transaction applies

    async def run(self, plain: Address) -> Login:
        first, *other = self._addresses(plain)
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

    def _addresses(self, plain: Address) -> Iterator[Address]:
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
            endpoint = self._endpoint
            self._tls_context = endpoint.ssl or await in_thread(endpoint.target.tls.context)
            self._used_tls = True
        return self._tls_context

    async def _over(self, address: Address) -> Login:
        try:
            return await self._log_in(address)
        except ConnectionLost as error:
            if self._bare or "unsupported startup parameter" not in str(error):
                raise
        self._bare = True
        return await self._log_in(address)

    async def _log_in(self, address: Address) -> Login:
        target, password = self._endpoint.target, self._password
        if self._bare:
            target = replace(target, startup=bare_startup(target.startup))
        if password is None:
            password = target.password_for(address.host)
        sock, tls = await dial(address)
        # A cancel request goes the way that the session went.
        address = replace(address, tls=address.tls if tls else None, tls_optional=False)
        session = Session(sock, tls, address, self._poller)
        scram = Scram(target, password or "", tls.certificate if tls else None)
        try:
            authenticate = functools.partial(_authenticate, session, scram)
            protocol = await _asyncpg.connect(target, address.host, password, authenticate)
            server = await identify(session, dict(session.reported))
            return await self._establish(session, protocol, server)
        except BaseException as error:
            if (
                isinstance(wrong := root_cause(error), asyncpg.InvalidPasswordError)
                and not password
            ):
                wrong.args = (f"{describe(wrong)}, since no password was given",)
            # Briefly, also when cancelled, so that the server has ended the session by then.
            with trio.move_on_after(
                _GOODBYE_SECONDS if session.stream.cancels.key else 0, shield=True
            ):
                await session.aclose()
            raise

    async def _establish(
        self, session: Session, protocol: _asyncpg.Protocol, server: ServerInfo
    ) -> Login:
        self._admit(server)
        if mismatch := server.mismatch(self._attrs):
            raise Unsuitable(mismatch, server)
        place = replace(session.stream.address, tls=None, tls_direct=False)
        login = Login(session, server, self._attrs, place)
        if self._finish is None or self._databases is None:
            return login
        endpoint, proxy = self._endpoint, server.proxy
        pooled = server.behind_pooler if endpoint.pooler is None else endpoint.pooler
        shared = pooled or server.behind_pooler or self._bare
        if proxy.dedicates_session:
            pooled, shared = True, self._bare  # Pgpool-II's reset drops prepared statements
        await refuse_state_from_login_triggers(session, is_shared=shared or pooled)
        asked = endpoint.target.settings() if shared else {}
        tracked: dict[str, str] = {}
        settings: dict[str, str] = {}
        if shared:
            tracked, settings = split_settings(asked, session)
            may_reuse = proxy.route.may_reuse_session
            await check_presets(session, [*tracked, *settings], may_reuse_session=may_reuse)
            if self._databases.are_watched:  # a listener or a lock binds no values
                await refuse_statement_cache(session)
        statements, probe = await join_database(session, self._databases, pooled=pooled)
        state = LoginState(
            probe, server.has_role, shared, tracked, settings, server.has_wal_functions
        )
        if pooled:
            route = proxy.route(state)
        else:
            route = SessionPooler(state, proxy.route) if shared else Route(state)
        session.establish(proxy, route, statements, protocol)
        if route.preparation.request:
            await session.query(route.preparation.request)
        if asked or not route.orders_cancels:
            # A rehearsal. A bad setting fails here, as at a direct login, and so does a proxy
            # that cannot carry a transaction and its reset. The reset also sets the tracked.
            session.begin(BeginOptions({}))
            await run_script(session, "SELECT")
            await clean_up(session)
        await run_setup(session, endpoint)
        await self._finish(session)
        return replace(login, clean_start=route.clean_start.request)


async def _authenticate(session: Session, scram: Scram, protocol: _asyncpg.Protocol) -> None:
    """Carry messages between the server and whoever knows its method: scramp or asyncpg."""
    flight = session.send("ask", Flight(protocol.answer(b"") or b""))
    streamed = flight.walked.streamed
    while True:
        if not streamed:
            await flight.wait()
        output = b""
        while streamed:
            whole = streamed.pop(0)
            if whole.startswith(b"K"):
                session.stream.cancels.set_key(whole[5:])
            elif (answer := await scram.answer(whole)) is not None or (
                answer := protocol.answer(whole)
            ) is not None:
                output += answer
            else:  # asyncpg refuses the method
                return
        if flight.settled:
            session.check(flight)
            scram.check_finished()
            protocol.logged_in(session.reported["server_version"])
            return
        session.send_more("ask", output)


def root_cause(error: BaseException) -> BaseException:
    return error.__cause__ if isinstance(error, ConnectionLost) and error.__cause__ else error


def rejects_our_certificate(error: BaseException) -> bool:
    reason = getattr(error, "reason", None) if isinstance(error, ssl.SSLError) else None
    return re.search("ALERT_.*(CERTIFICATE|UNKNOWN_CA)", reason or "") is not None
