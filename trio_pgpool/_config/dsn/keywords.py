"""The names that a connection string may use, and what becomes of the others."""

import difflib
import re
from collections.abc import Iterable

from . import vendors

# libpq's parameters, each with its environment variable.
LIBPQ: dict[str, str | None] = {
    "application_name": "PGAPPNAME",
    "channel_binding": "PGCHANNELBINDING",
    "client_encoding": "PGCLIENTENCODING",
    "connect_timeout": "PGCONNECT_TIMEOUT",
    "dbname": "PGDATABASE",
    "fallback_application_name": None,
    "gssdelegation": "PGGSSDELEGATION",
    "gssencmode": "PGGSSENCMODE",
    "gsslib": "PGGSSLIB",
    "host": "PGHOST",
    "hostaddr": "PGHOSTADDR",
    "keepalives": None,
    "keepalives_count": None,
    "keepalives_idle": None,
    "keepalives_interval": None,
    "krbsrvname": "PGKRBSRVNAME",
    "load_balance_hosts": "PGLOADBALANCEHOSTS",
    "max_protocol_version": "PGMAXPROTOCOLVERSION",
    "min_protocol_version": "PGMINPROTOCOLVERSION",
    "oauth_client_id": None,
    "oauth_client_secret": None,
    "oauth_issuer": None,
    "oauth_scope": None,
    "options": "PGOPTIONS",
    "passfile": "PGPASSFILE",
    "password": "PGPASSWORD",
    "port": "PGPORT",
    "replication": None,
    "require_auth": "PGREQUIREAUTH",
    "requirepeer": "PGREQUIREPEER",
    "scram_client_key": None,
    "scram_server_key": None,
    "service": "PGSERVICE",
    "servicefile": "PGSERVICEFILE",
    "ssl_max_protocol_version": "PGSSLMAXPROTOCOLVERSION",
    "ssl_min_protocol_version": "PGSSLMINPROTOCOLVERSION",
    "sslcert": "PGSSLCERT",
    "sslcertmode": "PGSSLCERTMODE",
    "sslcompression": "PGSSLCOMPRESSION",
    "sslcrl": "PGSSLCRL",
    "sslcrldir": "PGSSLCRLDIR",
    "sslkey": "PGSSLKEY",
    "sslkeylogfile": None,
    "sslmode": "PGSSLMODE",
    "sslnegotiation": "PGSSLNEGOTIATION",
    "sslpassword": None,
    "sslrootcert": "PGSSLROOTCERT",
    "sslsni": "PGSSLSNI",
    "target_session_attrs": "PGTARGETSESSIONATTRS",
    "tcp_user_timeout": None,
    "user": "PGUSER",
}
SECRETS = ("password", "sslpassword")

POOLER = "pgbouncer"  # Prisma's word for `pooler=True`
NOT_SETTINGS = frozenset({*LIBPQ, POOLER, *vendors.TIME_LIMITS})

# Besides libpq's, the names whose near misses are refused.
_WORTH_CORRECTING = (
    *("database", "requiressl", "ssl", "timeout", "unix_sock", "currentSchema", "targetServerType"),
    *(POOLER, "connection_limit", "pool_timeout", "schema", "sslaccept", "supa"),
    *("command_timeout", "queryTimeout"),
)
_COMMON_SETTINGS = {
    "idle_in_transaction_session_timeout",
    "jit",
    "lock_timeout",
    "search_path",
    "statement_timeout",
    "timezone",
}
_LOOKS_ALIKE = re.compile("tcp_keepalives_|wal_|password_encryption$|md5_password_warnings$")
_SECURITY_WORD = re.compile("ssl|tls|pass|pwd|gss|krb|auth(?!orization)|cert|secret|encrypt")


def is_known(name: str) -> bool:
    """Whether this is surely a parameter's name, and not a piece of a password."""
    groups = LIBPQ, [POOLER], vendors.NAMES, _COMMON_SETTINGS
    return any(name in group for group in groups)


def canonical(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Give libpq's parameters libpq's names. A key outside `NOT_SETTINGS` is a server setting."""
    values: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for name, key, value in vendors.translate(pairs):
        if key not in NOT_SETTINGS:
            _check_setting_name(key)
        if key in values and spellings[key] != name and values[key] != value:
            raise ValueError(f"{spellings[key]} and {name} contradict each other: keep one")
        values[key], spellings[key] = value, name
    return values


def _check_setting_name(name: str) -> None:
    """Refuse near misses: the server would too, but only after a login without their protection."""
    if not re.fullmatch(r"[A-Za-z_][\w.-]*", name):
        raise ValueError("a connection parameter's name is not made of letters, digits, _ and .")
    letters = re.sub(r"[_.-]", "", name.lower())
    known = {key.replace("_", "").lower(): key for key in (*LIBPQ, *_WORTH_CORRECTING)}
    known |= {"username": "user", "hostname": "host"}
    # Only a custom setting has a dot; only these real ones resemble a parameter.
    real = name in _COMMON_SETTINGS or _LOOKS_ALIKE.match(name)
    plausible = "." in name or real
    if close := difflib.get_close_matches(letters, known, n=1, cutoff=1 if plausible else 0.8):
        raise ValueError(f"unknown connection parameter {name}: did you mean {known[close[0]]}?")
    if not plausible and _SECURITY_WORD.search(letters):
        raise ValueError(
            f"unknown connection parameter {name}: it looks like a security parameter, so use "
            "libpq's name for it, such as sslmode, sslrootcert or password"
        )
