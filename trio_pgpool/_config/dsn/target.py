"""Everything that a login needs, as plain values."""

import ipaddress
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType

from . import syntax
from .keywords import POOLER
from .parameters import Parameters
from .passfile import find_password
from .require_auth import allowed_auth_methods
from .time_limit import statement_timeout
from .tls import Tls, read_tls

# A setting's name and value, or any other word. A backslash escapes a space.
_OPTION = re.compile(r"(?:-c\s*|--)([^\s=]+)=((?:\\.|\S)*)|((?:\\.|\S)+)")
_ROUTING = ("endpoint=", "project=", "reference=")  # for a hosting service's own proxy
# libpq is built with one of these: Linux distributions choose the first.
_SOCKET_FOLDERS = ("/var/run/postgresql", "/tmp")
_SOCKET_FILE = re.compile(r"(/.*)?/\.s\.PGSQL\.([0-9]+)")  # as Cloud SQL's docs give it
_CHANNEL_BINDING = ("disable", "prefer", "require")
_SESSION_ATTRS = ("any", "read-write", "read-only", "primary", "standby", "prefer-standby")


@dataclass(frozen=True)
class Host:
    """A host name or socket folder. With an ``address``, the name only identifies the server."""

    name: str
    port: int
    address: str | None = None

    @property
    def is_socket(self) -> bool:
        return self.address is None and self.name.startswith("/")

    @property
    def socket_path(self) -> str:
        return os.path.join(self.name, f".s.PGSQL.{self.port}")

    def __str__(self) -> str:
        if self.is_socket:
            return self.socket_path
        return f"[{self.name}]:{self.port}" if ":" in self.name else f"{self.name}:{self.port}"


@dataclass(frozen=True)
class Keepalive:
    """TCP keepalive, with ``idle`` and ``interval`` in seconds. 0 means the system's default."""

    enabled: bool = True
    idle: int = 10
    interval: int = 5
    count: int = 3
    user_timeout_ms: int | None = None


@dataclass(frozen=True)
class Target:
    """Where and how to log in. The hosts are alternatives."""

    hosts: tuple[Host, ...]
    user: str
    database: str
    password: str | None = field(repr=False)
    passfile: Path
    connect_timeout: float | None
    keepalive: Keepalive
    tls: Tls
    channel_binding: str  # disable, prefer or require
    auth_methods: frozenset[str]  # those that require_auth allows
    session_attrs: str | None
    shuffle_hosts: bool
    pooler: bool | None  # True if the string says so; else it is to be detected
    startup: Mapping[str, str] = field(hash=False)

    def settings(self) -> dict[str, str]:
        """What `startup` sets, by lower-case name, also through `-c` and `--` in its options."""
        options = _OPTION.findall(self.startup.get("options", ""))
        if any(other and not other.startswith(_ROUTING) for _, _, other in options):
            raise ValueError("behind a pooler, write each of the options as -c name=value")
        return _settings(self.startup)

    def password_for(self, host: Host) -> str | None:
        """The password given, else what the password file holds for this host now."""
        if self.password is not None:
            return self.password
        names = [host.name, "localhost"] if host.name in _SOCKET_FOLDERS else [host.name]
        return find_password(self.passfile, names, host.port, self.database, self.user)


def parse_dsn(dsn: str | None, environ: Mapping[str, str] = os.environ) -> Target:
    """Read a connection string, filling its gaps from the service file and the environment."""
    parameters = Parameters({} if dsn is None else syntax.read(dsn), environ)
    user = parameters.user()
    return Target(
        hosts=tuple(_hosts(parameters)),
        user=user,
        database=parameters.get("dbname") or user,
        password=parameters.get("password"),
        passfile=parameters.path("passfile") or parameters.home / ".pgpass",
        connect_timeout=_connect_timeout(parameters),
        keepalive=_keepalive(parameters),
        tls=read_tls(parameters),
        channel_binding=parameters.choice("channel_binding", _CHANNEL_BINDING) or "prefer",
        auth_methods=allowed_auth_methods(parameters),
        session_attrs=parameters.choice("target_session_attrs", _SESSION_ATTRS),
        shuffle_hosts=parameters.choice("load_balance_hosts", ("disable", "random")) == "random",
        pooler=parameters.choice(POOLER, ("true", "false")) == "true" or None,
        startup=MappingProxyType(_startup(parameters)),
    )


def _hosts(parameters: Parameters) -> Iterator[Host]:
    addresses = parameters.items("hostaddr")
    names = parameters.items("host") or addresses or [""]
    addresses = addresses or [""] * len(names)
    ports = parameters.items("port") or [""]
    if len(ports) == 1:
        ports *= len(names)
    for parameter, items in (("hostaddr", addresses), ("port", ports)):
        if len(items) != len(names):
            raise parameters.error(parameter, f"has {len(items)} entries for {len(names)} hosts")

    for name, address, port in zip(names, addresses, ports, strict=True):
        if socket := _SOCKET_FILE.fullmatch(name):
            name, port = socket[1] or "/", socket[2]
        if port and not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536):
            raise parameters.error("port", "must be a number from 1 to 65535")
        if address and not _is_ip_address(address):
            raise parameters.error("hostaddr", "must be a numeric IP address")
        if not (re.fullmatch(r"/.*|[\w.-]*", name) or _is_ip_address(name)):
            raise parameters.error(
                "host", "must be a name, an IP address or a socket folder's absolute path"
            )
        for each in [name or address] if name or address else [*_SOCKET_FOLDERS, "localhost"]:
            yield Host(each, int(port or 5432), address or None)


def _is_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _connect_timeout(parameters: Parameters) -> float | None:
    if (value := parameters.get("connect_timeout")) is None:
        return None
    if not re.fullmatch(r"\s*[+-]?[0-9]+(\.[0-9]*)?\s*", value, re.ASCII):
        raise parameters.error("connect_timeout", "must be a number of seconds")
    return float(value) if float(value) > 0 else math.inf


def _keepalive(parameters: Parameters) -> Keepalive:
    has_timeout = parameters.get("tcp_user_timeout") is not None
    return Keepalive(
        enabled=parameters.integer("keepalives", 1) != 0,
        idle=parameters.integer("keepalives_idle", Keepalive.idle),
        interval=parameters.integer("keepalives_interval", Keepalive.interval),
        count=parameters.integer("keepalives_count", Keepalive.count),
        user_timeout_ms=parameters.integer("tcp_user_timeout", 0) if has_timeout else None,
    )


def _startup(parameters: Parameters) -> dict[str, str]:
    startup = parameters.settings()
    if name := parameters.get("application_name") or parameters.get("fallback_application_name"):
        startup["application_name"] = name
    if options := parameters.get("options"):
        startup["options"] = options
    if limit := statement_timeout(parameters, _settings(startup).get("statement_timeout")):
        # The server applies `options` first, so this overrides a longer limit there too.
        startup = {n: value for n, value in startup.items() if n.lower() != "statement_timeout"}
        startup["statement_timeout"] = limit
    return startup


def _settings(startup: Mapping[str, str]) -> dict[str, str]:
    given = dict(startup)
    options = _OPTION.findall(given.pop("options", ""))
    pairs = [(n.replace("-", "_"), re.sub(r"\\(.)", r"\1", v)) for n, v, _ in options if n]
    return {name.lower(): value for name, value in [*pairs, *given.items()]}
