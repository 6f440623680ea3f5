"""Tries an endpoint's hosts in order, and tells why none gave a session."""

import contextlib
import errno
import inspect
import random
import re
import traceback
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import NamedTuple

import asyncpg
import trio

from .._config import Endpoint, Host, is_text
from .._errors import ConnectError, ConnectionLost, describe
from .._prepared import Databases
from .._transport import Address, Poller, TlsRefused, resolve
from .attempt import Attempt, Finish, Login, Unsuitable, rejects_our_certificate, root_cause
from .pooler import PresetRole
from .scram import Untrusted
from .server_info import ServerInfo
from .setup import SetupFailed

_EXPECTED = (
    OSError,
    ValueError,  # from a TLS file or a host name
    trio.TooSlowError,
    ConnectionLost,
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    PresetRole,
    Unsuitable,
    Untrusted,
    SetupFailed,
)
# Waiting does not mend these.
_LASTING = (
    asyncpg.InvalidAuthorizationSpecificationError,
    asyncpg.InvalidCatalogNameError,
    asyncpg.SyntaxOrAccessError,
    asyncpg.DataError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    TlsRefused,
    Untrusted,
    ValueError,
    SetupFailed,
)
# PgBouncer gives every refusal the same SQLSTATE.
_LASTING_AT_A_POOLER = ("authentication failed", "no such", "not exist", "unsupported", "required")
# PgCat reports a database or a user that it does not know with the SQLSTATE of a system error.
_UNKNOWN_TO_PGCAT = "No pool configured"
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)


class Shortage(Exception):
    """This process ran out of descriptors, threads or memory."""


class StatementMode(Exception):
    """The pooler allows no transactions."""


class Search(NamedTuple):
    """What an endpoint's other connections have found out."""

    first: Address | None = None  # tried before the rest, as long as its name leads there
    is_read_only: bool = False  # no host is known to take writes, so `first` will do as it is
    # Where sessions that take writes are logged in at this moment.
    in_use: Callable[[], Collection[Address]] = tuple
    # Why a server must not be used, whatever its role.
    objection: Callable[[ServerInfo], str | None] = lambda server: None
    # These tell where the login waits, and when the server there has identified itself.
    on_dial: Callable[[Address | None], None] = lambda place: None
    on_answer: Callable[[], None] = lambda: None


async def log_in(
    endpoint: Endpoint, poller: Poller, databases: Databases, finish: Finish, search: Search
) -> Login:
    """Raises ConnectError if no host gives a suitable session."""
    tries = _Tries(endpoint, poller, databases, finish, await _ask_password(endpoint), search)
    wanted = endpoint.session_attrs
    falls_back = endpoint.target.session_attrs is None and not endpoint.replica
    read_only: dict[Address, bool] = {}  # with whether it is a standby
    for attrs in ("standby", "any") if wanted == "prefer-standby" else (wanted,):
        places = _Places(endpoint, tries.failures, search.first)
        while place := await places.next():
            # The last place need not be visited twice to learn that nothing better is left.
            is_best = places.are_over and not (read_only or search.in_use())
            takes_any = falls_back and (is_best or (search.is_read_only and place == search.first))
            if login := await tries.at(place, places.name, "any" if takes_any else attrs):
                return login
            failure = tries.failures[places.name]
            if isinstance(failure, Unsuitable):
                if not search.objection(failure.server):
                    read_only[place] = failure.server.standby
            elif place in search.in_use() and is_alive(failure) and not places.are_shuffled:
                raise _connect_error(endpoint, tries.failures)  # no reason to leave a primary
    # A primary first, since a standby may lag. But never away from one that is taking writes.
    for place in sorted(read_only, key=read_only.__getitem__) if falls_back else ():
        if (not (used := search.in_use()) or place in used) and (
            login := await tries.at(place, str(place.host), "any")
        ):
            return login
    raise _connect_error(endpoint, tries.failures)


async def visit(
    endpoint: Endpoint, poller: Poller, wanted: Callable[[Address], bool], attrs: str, grace: float
) -> Login | None:
    """Log in and out again at the first wanted place that meets `attrs`. Gives that login."""
    places, tries = _Places(endpoint, {}, None), None
    while place := await places.next():
        if not wanted(place):
            continue
        if tries is None:
            try:
                tries = await _Tries.for_visits(endpoint, poller)
            except ConnectError:
                return None
        if login := await tries.at(place, places.name, attrs):
            with trio.move_on_after(grace):
                await login.session.aclose()
            return login
    return None


async def log_in_briefly(
    endpoint: Endpoint, poller: Poller, place: Address
) -> Login | BaseException:
    """A session that only takes our own questions, and that the caller closes. Or why not."""
    try:
        tries = await _Tries.for_visits(endpoint, poller)
    except ConnectError as error:
        return error
    return await tries.at(place, "", "any") or tries.failures[""]


async def addresses_of(
    endpoint: Endpoint, host: Host, failures: dict[str, BaseException] | None = None
) -> list[Address]:
    """Empty if its name cannot be looked up."""
    failures = {} if failures is None else failures
    with _noting(failures, str(host)), trio.fail_after(endpoint.connect_timeout):
        return [Address(host, *found, endpoint.target.keepalive) for found in await resolve(host)]
    return []


class _Places:
    """An endpoint's addresses in order. A name is looked up only once its turn has come."""

    def __init__(
        self, endpoint: Endpoint, failures: dict[str, BaseException], first: Address | None
    ) -> None:
        self.name = ""  # of the latest
        self.are_shuffled = endpoint.target.shuffle_hosts
        self._endpoint = endpoint
        self._failures = failures
        self._first = first
        self._hosts = list(endpoint.target.hosts)
        self._addresses: list[Address] = []
        self._several = False
        if self.are_shuffled:
            random.SystemRandom().shuffle(self._hosts)
        if first is not None:
            self._hosts.sort(key=lambda host: host != first.host)

    @property
    def are_over(self) -> bool:
        return not (self._addresses or self._hosts)

    async def next(self) -> Address | None:
        endpoint, first = self._endpoint, self._first
        while self._hosts and not self._addresses:
            host = self._hosts.pop(0)
            self._addresses = await addresses_of(endpoint, host, self._failures)
            if first is not None and first.host == host and not self._addresses:
                self._addresses = [first]  # it is the resolver that has failed, not the server
            if self.are_shuffled:
                random.SystemRandom().shuffle(self._addresses)
            self._addresses.sort(key=lambda address: address != first)
            self._several = len(self._addresses) > 1
        if not self._addresses:
            return None
        address = self._addresses.pop(0)
        self.name = (
            f"{address.host} at {address.socket_address[0]}" if self._several else str(address.host)
        )
        return address


class _Tries:
    def __init__(
        self,
        endpoint: Endpoint,
        poller: Poller,
        databases: Databases | None,
        finish: Finish | None,
        password: str | None,
        search: Search,
    ) -> None:
        self._search = search
        self.failures: dict[str, BaseException] = {}
        self._seconds = endpoint.connect_timeout
        self._attempt = partial(Attempt, endpoint, poller, databases, password, finish=finish)

    @classmethod
    async def for_visits(cls, endpoint: Endpoint, poller: Poller) -> "_Tries":
        return cls(endpoint, poller, None, None, await _ask_password(endpoint), Search())

    async def at(self, place: Address, name: str, attrs: str) -> Login | None:
        self._search.on_dial(place)
        with _noting(self.failures, name), trio.fail_after(self._seconds):
            return await self._attempt(attrs, admit=self._admit).run(place)
        self._search.on_dial(None)
        return None

    def _admit(self, server: ServerInfo) -> None:
        self._search.on_answer()
        if objection := self._search.objection(server):
            raise Unsuitable(objection, server)


@contextlib.contextmanager
def _noting(failures: dict[str, BaseException], place: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = root_cause(error)
        if shortage := _shortage(cause):
            failure: BaseException = Shortage(f"this process is out of resources ({shortage})")
        elif re.search("statement (pooling|pooler) mode", str(cause)):
            failure = StatementMode(
                "this pooler is in statement mode, which allows no transactions; "
                "set its pool_mode to transaction or session"
            )
        elif isinstance(error, _EXPECTED):
            failures[place] = cause
            return
        else:
            raise
        failure.__cause__ = cause
        failures[place] = failure


def _shortage(error: BaseException | None) -> str | None:
    """What ran out, if that is behind this error. It can strike in an import or a TLS file."""
    while error is not None:
        if (
            isinstance(error, MemoryError)
            or (isinstance(error, OSError) and error.errno in _SHORTAGES)
            or (isinstance(error, RuntimeError) and "new thread" in str(error))
            # The loader of an extension module gives only the text.
            or (isinstance(error, ImportError) and "Too many open files" in str(error))
        ):
            return describe(error)
        error = error.__cause__ or error.__context__
    return None


def is_alive(failure: BaseException) -> bool:
    """Does this failure to log in say nothing against the server?"""
    return (
        isinstance(failure, Shortage | asyncpg.TooManyConnectionsError)
        or "no more connections allowed" in str(failure)
        or _is_lasting(failure)
    )


def _connect_error(endpoint: Endpoint, failures: dict[str, BaseException]) -> ConnectError:
    silent = f"no answer within {endpoint.connect_timeout:g} s (connect_timeout)"
    causes = "; ".join(
        f"{place}: {silent if isinstance(error, trio.TooSlowError) else describe(error)}"
        for place, error in failures.items()
    )
    target = endpoint.target
    # Whatever another host says, a server that refused us will do so again.
    lasting = [error for error in failures.values() if _is_lasting(error)]
    error = ConnectError(
        f"could not log in to database {target.database!r} as {target.user!r}: {causes}",
        retryable=not lasting,
    )
    cause = (lasting or list(failures.values()))[0]
    is_wrapped = isinstance(cause, SetupFailed | Shortage | StatementMode)
    error.__cause__ = cause.__cause__ if is_wrapped else cause
    return error


def _is_lasting(error: BaseException) -> bool:
    if isinstance(error, asyncpg.ProtocolViolationError):
        return any(words in str(error) for words in _LASTING_AT_A_POOLER)
    if isinstance(error, asyncpg.PostgresSystemError) and _UNKNOWN_TO_PGCAT in str(error):
        return True
    return isinstance(error, (*_LASTING, StatementMode)) or rejects_our_certificate(error)


async def _ask_password(endpoint: Endpoint) -> str | None:
    if not callable(endpoint.password):
        return endpoint.password
    problem = f"gave no answer within {endpoint.connect_timeout:g} s (connect_timeout)"
    with trio.move_on_after(endpoint.connect_timeout):
        try:
            answer = endpoint.password()
            password: object = await answer if inspect.isawaitable(answer) else answer
        except Exception as error:
            # Neither quoted nor chained: its text may hold the secret.
            place = traceback.extract_tb(error.__traceback__)[-1]
            problem = f"raised {type(error).__name__} at {place.filename}:{place.lineno}"
        else:
            if isinstance(password, str) and is_text(password):
                return password
            raise ConnectError(
                f"the password callable must return a str without NUL or lone surrogates, "
                f"and returned a {type(password).__name__}",
                retryable=False,
            )
    raise ConnectError(f"the password callable for {endpoint.name} {problem}")
