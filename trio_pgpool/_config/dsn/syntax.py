"""Reading and writing the two forms of a connection string: the URL, and key=value."""

import re
from urllib.parse import quote, unquote

from .keywords import SECRETS, canonical, is_known
from .vendors import jdbc_tls

_SCHEME = re.compile(r"(postgres(?:ql)?)(?:\+\w+)?://", re.IGNORECASE)
_JDBC = re.compile(r"jdbc:(postgres(?:ql)?):(//)?", re.IGNORECASE)
_ADDRESS = re.compile(r"(?:\[([^\[\]]+)\]|([^\[\]:]*))(?::([0-9]*))?")
_PAIR = re.compile(
    r"""\s* (?P<name>[A-Za-z_][\w.-]*) \s* = (?P<gap>\s*+)
        (?: '(?P<quoted>(?>\\.|[^\\'])*+)' | (?!')(?P<bare>(?>\\.|[^\\\s])*+) ) (?=\s|\Z)""",
    re.ASCII | re.DOTALL | re.VERBOSE,
)
_URL_HELP = (
    "In a URL's password and other values, write @ as %40, / as %2F, ? as %3F, # as %23, "
    "& as %26 and % as %25; urllib.parse.quote(value, safe='') does this."
)
_PAIR_HELP = (
    "Put a value that is empty or has a space in single quotes, as in password='a b', "
    "and escape ' and \\ with a backslash."
)


def read(dsn: str) -> dict[str, str]:
    """The string's parameters, with hosts and ports as libpq's comma-separated lists."""
    if not isinstance(dsn, str):
        raise TypeError(f"a connection string must be a str, not {type(dsn).__name__}")
    if scheme := _SCHEME.match(url := dsn.strip()):
        return _read_url(url[scheme.end() :])
    if scheme := _JDBC.match(url):
        rest = url[scheme.end() :]
        return _read_url(rest if scheme[2] else "localhost/" + rest.removeprefix("/"), jdbc=True)
    return _read_pairs(dsn)


def replace_dsn(dsn: str, **libpq_keywords: str) -> str:
    """The same connection string, in the same form, with these parameters replaced.

    Other clients' spellings become libpq's. A new ``host`` drops the old one's ``hostaddr``.
    """
    values = read(dsn)
    if "host" in libpq_keywords:
        values.pop("hostaddr", None)
        if len(ports := set(values.get("port", "").split(","))) == 1 and "port" in values:
            values["port"] = ports.pop()  # one port fits any number of hosts
    values |= canonical(libpq_keywords.items())
    if scheme := _SCHEME.match(dsn.strip()) or _JDBC.match(dsn.strip()):
        return f"{scheme[1].lower()}://{_write_url(values)}"
    return " ".join(f"{name}={_write_value(name, value)}" for name, value in values.items())


def _read_pairs(text: str) -> dict[str, str]:
    pairs: list[tuple[str, str]] = []
    after_bare_secret = False
    while text.strip():
        if not (match := _PAIR.match(text)):
            raise ValueError(
                "the connection string is neither a postgresql:// URL nor a list of "
                f"key=value pairs. {_PAIR_HELP}"
            )
        name, bare, text = match["name"], match["bare"], text[match.end() :]
        if after_bare_secret and not is_known(name):
            raise ValueError(
                "the connection string has an unknown parameter after its password, which may "
                f"be misspelt, or part of the password. {_PAIR_HELP}"
            )
        # libpq reads "user= password=x" as the user "password=x".
        if match["gap"] and bare and "=" in bare and is_known(bare.partition("=")[0]):
            raise ValueError(f"a parameter of the connection string has no value. {_PAIR_HELP}")
        after_bare_secret |= name in SECRETS and bare is not None
        pairs.append((name, re.sub(r"(?s)\\(.)", r"\1", match["quoted"] or bare or "")))
    return canonical(pairs)


def _read_url(text: str, jdbc: bool = False) -> dict[str, str]:
    location, _, query = text.partition("?")
    authority, _, database = location.partition("/")
    credentials, _, addresses = authority.rpartition("@")
    user, _, password = credentials.partition(":")
    # In "app:12/34@db" the password would pass for a port and a database.
    # JDBC has its user and password in the query, so there an @ is no such sign.
    if ":" in authority and "@" in database + ("" if jdbc and "/" in location else query):
        raise _url_error("is ambiguous: it has an @ after a / or ?")
    if "#" in addresses + database + query:
        raise _url_error("has a #")

    hosts, ports = zip(*map(_read_address, addresses.split(",")), strict=True)
    parts = {
        "user": user,
        "password": password,
        "host": ",".join(hosts),
        "port": ",".join(ports),
        "dbname": database,
    }
    if jdbc:  # Java reads these as it does a web form
        parts["dbname"], query = database.replace("+", " "), query.replace("+", " ")
    values = {name: _decode(value) for name, value in parts.items() if value}
    return values | _read_query(query, jdbc)


def _read_address(text: str) -> tuple[str, str]:
    if not (match := _ADDRESS.fullmatch(text)):
        raise _url_error(
            "has a malformed host or port: expected user:password@host:5432, "
            "with an IPv6 address in [brackets]"
        )
    return match[1] or match[2], match[3] or ""


def _read_query(query: str, jdbc: bool) -> dict[str, str]:
    pairs: list[tuple[str, str]] = []
    for item in filter(None, query.split("&")):
        name, equals, value = item.partition("=")
        if not (equals or (jdbc and name == "ssl")):
            raise _url_error("has a parameter without an =")
        name = _decode(name)
        if not is_known(name) and any(earlier in SECRETS for earlier, _ in pairs):
            raise _url_error(
                "has an unknown parameter after its password, which may be misspelt, or part of "
                "the password; if it is a server setting, put it before the password"
            )
        if name == "options" and value.startswith("-c+"):  # urlencode() wrote this
            value = value.replace("+", " ")
        pairs.append((name, _decode(value)))
    values = canonical(jdbc_tls(pairs) if jdbc else pairs)

    # SQLAlchemy lists hosts as host=a:5432&host=b:5433.
    if listed := [h for name, value in pairs if name == "host" for h in value.split(",")]:
        hosts, ports = zip(
            *(_read_address(h) if _ADDRESS.fullmatch(h) else (h, "") for h in listed), strict=True
        )
        values["host"] = ",".join(hosts)
        if any(ports):
            values["port"] = ",".join(port or values.get("port", "") for port in ports)
    return values


def _decode(text: str) -> str:
    if re.search("%(?![0-9A-Fa-f]{2})", text):
        raise _url_error("has a % that starts no escape")
    # A UnicodeDecodeError would carry the password.
    decoded = unquote(text, errors="surrogateescape")
    if not is_text(decoded):
        raise _url_error("has a NUL, or a % escape that is not UTF-8")
    return decoded


def is_text(value: str) -> bool:
    """Whether the protocol can carry this: a NUL would end the field, and start another."""
    return not re.search(r"[\0\ud800-\udfff]", value)


def _url_error(problem: str) -> ValueError:
    return ValueError(f"the connection URL {problem}. {_URL_HELP}")


def _write_url(values: dict[str, str]) -> str:
    rest = dict(values)

    def take(name: str) -> str:
        return quote(rest.pop(name), safe="") if rest.get(name) else ""

    user, password, database = take("user"), take("password"), take("dbname")
    url = f"{user}:{password}@" if password else f"{user}@" if user else ""

    hosts, ports = rest.get("host", "").split(","), rest.get("port", "").split(",")
    if len(ports) == 1:
        ports *= len(hosts)
    if all(hosts) and len(ports) == len(hosts):
        url += ",".join(map(_write_address, hosts, ports))
        del rest["host"]
        rest.pop("port", None)

    names = sorted(rest, key=lambda name: name in SECRETS)  # no setting may follow a secret
    query = "&".join(f"{name}={quote(rest[name], safe='/,')}" for name in names)
    return f"{url}/{database}" + (f"?{query}" if query else "")


def _write_address(host: str, port: str) -> str:
    is_ipv6 = ":" in host and not host.startswith("/")
    host = f"[{quote(host, safe=':')}]" if is_ipv6 else quote(host, safe="")
    return f"{host}:{quote(port, safe='')}" if port else host


def _write_value(name: str, value: str) -> str:
    if name not in SECRETS and re.fullmatch(r"[^\s'\\]+", value):
        return value
    return "'" + re.sub(r"['\\]", r"\\\g<0>", value) + "'"
