"""Other clients' parameters, as dashboards hand them out, in libpq's terms.

Each gets the meaning that it has for its own client, or is dropped if it only tunes that client.
"""

import re
from collections.abc import Iterable, Iterator, Mapping

Pairs = list[tuple[str, str]]

ALIASES = {
    # SQLAlchemy, asyncpg and pg8000
    "database": "dbname",
    "requiressl": "sslmode",
    "ssl": "sslmode",
    "timeout": "connect_timeout",
    "unix_sock": "host",
    # Prisma
    "schema": "search_path",
    # JDBC
    "ApplicationName": "application_name",
    "channelBinding": "channel_binding",
    "connectTimeout": "connect_timeout",
    "currentSchema": "search_path",
    "gssEncMode": "gssencmode",
    "loadBalanceHosts": "load_balance_hosts",
    "loginTimeout": "connect_timeout",
    "readOnly": "default_transaction_read_only",
    "requireAuth": "require_auth",
    "sslNegotiation": "sslnegotiation",
    "targetServerType": "target_session_attrs",
    "tcpKeepAlive": "keepalives",
}
# By the name as given, and the value in lower case.
_VALUES = {
    "loadBalanceHosts": {"true": "random", "false": "disable"},
    "requiressl": {"1": "require", "0": "prefer"},
    "ssl": {"true": "require", "1": "require", "false": "disable", "0": "disable"},
    "sslmode": {"no-verify": "require"},  # node-postgres
    "targetServerType": {
        "master": "primary",
        "preferprimary": "primary",
        "prefersecondary": "prefer-standby",
        "preferslave": "prefer-standby",
        "secondary": "standby",
        "slave": "standby",
    },
    "tcpKeepAlive": {"true": "1", "false": "0"},
}
# Limits on a statement's time, each with its unit.
TIME_LIMITS = {
    "command_timeout": "s",  # asyncpg
    "query_timeout": "ms",  # node-postgres
    "queryTimeout": "s",  # JDBC
    "socket_timeout": "s",  # Prisma. JDBC's socketTimeout limits only silence, and is dropped.
}
_DROPPED = (
    # SQLAlchemy and its drivers
    """async_fallback max_cacheable_statement_size max_cached_statement_lifetime
    prepare_threshold prepared_statement_cache_size prepared_statement_name_func
    statement_cache_size """
    # Prisma, Supabase and node-postgres
    """connection_limit max_connection_lifetime max_idle_connection_lifetime pool_timeout
    supa uselibpqcompat workaround """
    # JDBC
    """adaptiveFetch adaptiveFetchMaximum adaptiveFetchMinimum allowEncodingChanges
    assumeMinServerVersion autosave binaryTransfer binaryTransferDisable binaryTransferEnable
    cancelSignalTimeout cleanupSavepoints databaseMetadataCacheFields
    databaseMetadataCacheFieldsMiB defaultRowFetchSize disableColumnSanitiser escapeSyntaxCallMode
    groupStartupParameters gssResponseTimeout hideUnprivilegedObjects hostRecheckSeconds loggerFile
    loggerLevel logServerErrorDetail logUnclosedConnections maxResultBuffer maxSendBufferSize
    preferQueryMode preparedStatementCacheQueries preparedStatementCacheSizeMiB prepareThreshold
    protocolVersion quoteReturningIdentifiers readOnlyMode receiveBufferSize
    reWriteBatchedInserts sendBufferSize socketTimeout sslResponseTimeout stringtype tcpNoDelay
    unknownLength"""
)
DROPPED = frozenset(_DROPPED.split())
_CONNECTOR = (
    "asks for a Java library to make the connection. For Cloud SQL, run its Auth Proxy and name "
    "that as the host, or give the socket as host=/cloudsql/PROJECT:REGION:INSTANCE"
)
_REFUSED = {
    "cloudSqlInstance": _CONNECTOR,
    "socketFactory": _CONNECTOR,
    "sslidentity": "is a PKCS#12 file: convert it to PEM, and give that as sslcert and sslkey",
}
NAMES = frozenset({*ALIASES, *TIME_LIMITS, *DROPPED, *_REFUSED, "sslaccept", "sslfactory"})


def translate(pairs: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str, str]]:
    """Each parameter that is kept: its name as given, its name here, and its value here."""
    pairs = list(pairs)
    given = dict(pairs)
    if "sslaccept" in given:
        pairs = _prisma_tls(given)
    for name, value in pairs:
        # These values are dropped, or are free text to us, so nothing else would notice.
        if (name in DROPPED or name == "schema") and re.search(r"[?;]\w+=", value):
            raise ValueError(
                f"the connection parameter {name} has another inside its value: join them by &"
            )
        if name in _REFUSED:
            raise ValueError(f"the connection parameter {name} {_REFUSED[name]}")
        if name in DROPPED or (name == "loginTimeout" and "connectTimeout" in given):
            continue
        if name == "readOnly" and value.lower() == "false":
            continue  # JDBC's default, which must not override a role that is read-only
        if name == "schema":  # one name, exactly, where search_path is a list of SQL identifiers
            if not value:
                raise ValueError("the connection parameter schema is empty")
            value = '"' + value.replace('"', '""') + '"'
        yield name, ALIASES.get(name, name), _VALUES.get(name, {}).get(value.lower(), value)


def _prisma_tls(given: Mapping[str, str]) -> Pairs:
    values = dict(given)
    accept = values.pop("sslaccept")
    if accept not in ("strict", "accept_invalid_certs"):
        raise ValueError("sslaccept must be strict or accept_invalid_certs")
    # Prisma's sslcert is the authority to trust, and not a client's certificate.
    root = None if "sslkey" in values else values.pop("sslcert", None)
    if accept == "strict" and values.get("sslmode", "prefer") in ("prefer", "require", "verify-ca"):
        values["sslmode"] = "verify-full"
    if accept == "strict" and values["sslmode"] != "disable":
        values.setdefault("sslrootcert", root or "system")
    return list(values.items())


def jdbc_tls(pairs: Pairs) -> Pairs:
    """For a ``jdbc:`` URL, where ``ssl=true`` asks for more than it does elsewhere."""
    values = dict(pairs)
    flag = values.pop("ssl", "false").lower()
    if flag not in ("", "true", "false"):
        raise ValueError("in a jdbc: URL, ssl must be true or false")
    factory = values.pop("sslfactory", "LibPQFactory").removeprefix("org.postgresql.ssl.")
    if factory not in ("LibPQFactory", "NonValidatingFactory", "DefaultJavaSSLFactory"):
        raise ValueError("sslfactory names a Java class: use sslmode and sslrootcert instead")
    if flag != "false":
        values.setdefault("sslmode", "require" if factory.startswith("Non") else "verify-full")
    if factory == "DefaultJavaSSLFactory" and values.get("sslmode") != "disable":
        values.setdefault("sslrootcert", "system")
        if values.get("sslmode") in ("prefer", "require", "verify-ca"):
            values["sslmode"] = "verify-full"  # that factory always checks the issuer
    return list(values.items())
