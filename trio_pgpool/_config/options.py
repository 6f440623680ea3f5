"""Options of a pool and of its servers, checked before any socket opens."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from ssl import CERT_NONE, SSLContext
from typing import Any, Protocol, TypeAlias

from .begin import check_flag
from .dsn import Target, is_text, parse_dsn

Password: TypeAlias = str | Callable[[], str] | Callable[[], Awaitable[str]]


class Types(Protocol):
    """What ``setup`` gets: asyncpg's two ways to register a codec, valid during that call."""

    async def set_type_codec(
        self,
        typename: str,
        *,
        schema: str = "public",
        encoder: Callable[[Any], Any],
        decoder: Callable[[Any], Any],
        format: str = "text",
    ) -> None:
        """Convert a type with your own functions, as asyncpg's method of this name does."""

    async def set_builtin_type_codec(
        self, typename: str, *, schema: str = "public", codec_name: str, format: str | None = None
    ) -> None:
        """Convert a type with one of asyncpg's codecs, as its method of this name does."""


class Json(Protocol):
    """What ``json=`` takes: the :mod:`json` module, ``orjson`` or the like."""

    def dumps(self, value: Any, /) -> str | bytes: ...
    def loads(self, text: str, /) -> Any: ...


Setup: TypeAlias = Callable[[Types], Awaitable[object]]


@dataclass(frozen=True, repr=False)
class Server:
    """One server of a pool, with options of its own. A ``None`` takes the pool's value.

    Args:
        dsn: A connection string. Hosts within it are alternatives, tried in order.
        size: Connections to this server. :meth:`Pool.resize` leaves it alone.
        replica: Serve only transactions that ask for ``replica=True``.
        max_lag: A replica that is more seconds behind than this serves nothing until it has
            caught up. ``None`` is no limit.
        password: As for :func:`open_pool`.
        ssl: As for :func:`open_pool`.
        pooler: As for :func:`open_pool`.
    """

    dsn: str
    _: KW_ONLY
    size: int | None = None
    replica: bool = False
    max_lag: float | None = 30
    password: Password | None = None
    ssl: SSLContext | None = None
    pooler: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.dsn, str):
            raise TypeError(
                f"a server is a connection string or a Server, not {type(self.dsn).__name__}"
            )
        if self.size is not None:
            check_count("size", self.size)
        check_flag("replica", self.replica)
        if self.max_lag is not None:
            check_seconds("max_lag", self.max_lag)
        if self.pooler is not None:
            check_flag("pooler", self.pooler)
        if isinstance(self.password, str):
            if not is_text(self.password):
                raise ValueError("password holds a NUL or a lone surrogate")
        elif not (self.password is None or callable(self.password)):
            raise TypeError(
                f"password must be a str or a callable, not {type(self.password).__name__}"
            )
        if not (self.ssl is None or isinstance(self.ssl, SSLContext)):
            raise TypeError(
                f"ssl must be an ssl.SSLContext, not {type(self.ssl).__name__}; "
                "to name a mode, put sslmode in the connection string"
            )

    def __repr__(self) -> str:
        return f"Server(<dsn>, size={self.size}, replica={self.replica}, pooler={self.pooler})"


@dataclass(frozen=True)
class Endpoint:
    """All that it takes to keep connections to one server."""

    target: Target
    size: int  # at opening
    replica: bool
    password: Password | None = field(repr=False)
    ssl: SSLContext | None
    pooler: bool | None
    setup: Setup | None
    connect_timeout: float
    json: Json | None
    has_own_size: bool = False
    max_lag: float | None = None  # only a replica has one

    @property
    def name(self) -> str:
        return ",".join(map(str, self.target.hosts)) + "/" + self.target.database

    @property
    def session_attrs(self) -> str:
        return self.target.session_attrs or ("any" if self.replica else "read-write")


def make_endpoint(
    server: str | Server,
    defaults: Server,
    setup: Setup | None = None,
    connect_timeout: float | None = None,
    json: Json | None = None,
) -> Endpoint:
    """Join a server's own options, the pool's and the connection string's, in that order."""
    if not isinstance(server, Server):
        server = Server(server)
    if not (setup is None or callable(setup)):
        raise TypeError(f"setup must be an async function, not {type(setup).__name__}")
    if json is not None and not all(callable(getattr(json, n, None)) for n in ("dumps", "loads")):
        raise TypeError("json must have dumps and loads, as the json module does")
    if connect_timeout is not None:
        check_seconds("connect_timeout", connect_timeout)
    target = parse_dsn(server.dsn)
    ssl = server.ssl or defaults.ssl
    if ssl is not None and (
        (target.tls.mode == "verify-ca" and ssl.verify_mode == CERT_NONE)
        or (target.tls.mode == "verify-full" and not ssl.check_hostname)
    ):
        raise ValueError(f"ssl: this context checks less than sslmode={target.tls.mode} asks for")
    poolers = server.pooler, defaults.pooler, target.pooler
    return Endpoint(
        target=target,
        size=server.size or defaults.size or 1,
        replica=server.replica,
        password=defaults.password if server.password is None else server.password,
        ssl=ssl,
        pooler=next((p for p in poolers if p is not None), None),
        setup=setup,
        connect_timeout=connect_timeout or target.connect_timeout or 10,
        json=json,
        has_own_size=server.size is not None,
        max_lag=server.max_lag if server.replica and server.max_lag != math.inf else None,
    )


def for_own_connections(server: str | Server, caller: str) -> Server:
    """For lanes, a listener or a lock, which can share a pool's `Server` but not its `size`."""
    if not isinstance(server, Server):
        return Server(server)
    if server.replica:
        raise ValueError(f"{caller} needs the primary, but this Server has replica=True")
    return replace(server, size=None)


@dataclass(frozen=True)
class Limits:
    """The times and bounds that a supervisor works to."""

    wait_timeout: float = 30
    max_waiting: int = 10_000
    reconnect_delay: tuple[float, float] = (0.05, 5)
    health_interval: float = 10
    grace: float = 5
    max_lifetime: float | None = None
    max_per_key: int | None = None
    idle_timeout: float | None = None
    warn_after: float | None = None

    def __post_init__(self) -> None:
        check_seconds("wait_timeout", self.wait_timeout)
        check_count("max_waiting", self.max_waiting, least=0)
        check_seconds("health_interval", self.health_interval)
        check_seconds("grace", self.grace)
        if self.max_lifetime is not None:
            check_seconds("max_lifetime", self.max_lifetime)
        if self.max_per_key is not None:
            check_count("max_per_key", self.max_per_key)
        if self.idle_timeout is not None:
            check_seconds("idle_timeout", self.idle_timeout)
        if self.warn_after is not None:
            check_seconds("warn_after", self.warn_after)
        if not isinstance(self.reconnect_delay, tuple | list) or len(self.reconnect_delay) != 2:
            raise TypeError("reconnect_delay must be a pair: the first and the longest delay")
        first, longest = self.reconnect_delay
        check_seconds("reconnect_delay", first)
        check_seconds("reconnect_delay", longest)
        if not first <= longest < math.inf:
            raise ValueError("reconnect_delay: the longest must be finite and at least the first")


def check_seconds(name: str, value: object, *, zero: bool = False) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds, not {type(value).__name__}")
    if not (value > 0 or (zero and value == 0)):
        raise ValueError(f"{name} must be {'0 or more' if zero else 'more than 0'}, not {value}")


def check_count(name: str, value: object, *, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
