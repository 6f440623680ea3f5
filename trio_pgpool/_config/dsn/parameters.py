"""The parameters in force: the string's, else its service's, else the environment's."""

import os
import pwd
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from .keywords import LIBPQ, NOT_SETTINGS, SECRETS
from .service import read_service
from .syntax import is_text

# What the pool cannot do, each with the values that do not ask for it.
_UNSUPPORTED: dict[str, tuple[str, ...]] = {
    "client_encoding": ("utf8", "utf-8", "unicode"),
    "gssdelegation": ("0",),
    "gssencmode": ("prefer", "disable"),
    "max_protocol_version": ("3.0", "3.2", "latest"),
    "min_protocol_version": ("3.0",),
    "oauth_client_id": (),
    "oauth_client_secret": (),
    "oauth_issuer": (),
    "oauth_scope": (),
    "replication": ("0", "false", "off", "no"),
    "requirepeer": (),
    "scram_client_key": (),
    "scram_server_key": (),
    "sslcertmode": ("allow", "disable"),
    "sslsni": ("1",),
}
_SETTING_VARIABLES = {"PGDATESTYLE": "datestyle", "PGGEQO": "geqo", "PGTZ": "timezone"}
# What a wrong separator leaves inside another value, as in "host=db;password=x".
_SWALLOWED = re.compile(
    r"(?i)(?<![\w.])(password|passwd|pwd|ssl\w*|channel_binding|gssencmode|require_auth"
    r"|requirepeer)\s*=|://.*:.*@"
)


class Parameters:
    """Checked values by libpq's names. An empty one hides those below it, and reads as absent."""

    def __init__(self, given: Mapping[str, str], environ: Mapping[str, str]) -> None:
        self._values: dict[str, str] = {}
        self._origins: dict[str, str] = {}
        self.home = Path(environ.get("HOME") or os.path.expanduser("~"))

        self._add(given, "the connection string")
        if ":" in given.get("user", "") and "password" not in given:
            raise self.error(
                "user",
                "has a colon, so it may hold the password: escape the two apart, and leave the "
                "colon between them raw. If the name has one, add an empty password parameter",
            )
        for name in ("service", "servicefile"):
            self._add_variable(name, environ)
        if service := self.get("service"):
            self._add(read_service(service, self._service_files(environ)), "the service file")
        for name in LIBPQ:
            self._add_variable(name, environ)
        if environ.get("PGREQUIRESSL", "").startswith("1"):
            self._add({"sslmode": "require"}, "PGREQUIRESSL")
        for variable, name in _SETTING_VARIABLES.items():
            value = environ.get(variable, "")
            if value.lower() not in ("", "default") and name not in map(str.lower, self._values):
                self._add({name: value}, variable)

        for name, harmless in _UNSUPPORTED.items():
            if (value := self.get(name) or "") and value.lower() not in harmless:
                other = f", or use {' or '.join(harmless)}" if harmless else ""
                raise self.error(name, f"asks for what trio_pgpool cannot do: remove it{other}")

    def _add(self, values: Mapping[str, str], origin: str) -> None:
        for name, value in values.items():
            if name in self._values:
                continue
            self._values[name], self._origins[name] = value, origin
            if not is_text(value):
                raise self.error(name, "has a NUL, or bytes that are not UTF-8")
            if name not in SECRETS and _SWALLOWED.search(value):
                raise self.error(
                    name,
                    "has another parameter or a URL inside its value: a URL's parameters start "
                    "with ? and are joined by &, and key=value pairs are separated by spaces",
                )

    def _add_variable(self, name: str, environ: Mapping[str, str]) -> None:
        if (variable := LIBPQ[name]) and (value := environ.get(variable)):
            self._add({name: value}, variable)

    def _service_files(self, environ: Mapping[str, str]) -> list[Path]:
        system = Path(environ.get("PGSYSCONFDIR") or "/etc/postgresql-common", "pg_service.conf")
        named = self.path("servicefile")
        paths = named or self.home / ".pg_service.conf", system
        return [path for path in paths if path == named or os.path.exists(path)]

    def error(self, name: str, problem: str) -> ValueError:
        return ValueError(f"{name} (from {self._origins[name]}) {problem}")

    def get(self, name: str) -> str | None:
        return self._values.get(name) or None

    def path(self, name: str) -> Path | None:
        return Path(value) if (value := self.get(name)) else None

    def items(self, name: str) -> list[str]:
        """A comma-separated list; empty if absent."""
        return [item.strip() for item in value.split(",")] if (value := self.get(name)) else []

    def choice(self, name: str, choices: Sequence[str]) -> str | None:
        # Empty is wrong here: "sslmode=$UNSET" must not turn into the lenient default.
        value = self._values.get(name)
        if value is not None and value not in choices:
            raise self.error(name, f"must be one of {', '.join(choices)}")
        return value

    def integer(self, name: str, default: int) -> int:
        """A whole number; a negative one counts as 0, as in libpq."""
        if (value := self.get(name)) is None:
            return default
        if not re.fullmatch(r"\s*[+-]?[0-9]{1,9}\s*", value, re.ASCII):
            raise self.error(name, "must be a whole number of at most nine digits")
        return max(int(value), 0)

    def user(self) -> str:
        try:
            return self.get("user") or pwd.getpwuid(os.geteuid()).pw_name
        except KeyError:
            raise ValueError(
                "this process's user has no name: give a user in the connection string or PGUSER"
            ) from None

    def settings(self) -> dict[str, str]:
        """What is not a client's parameter is the server's."""
        return {name: value for name, value in self._values.items() if name not in NOT_SETTINGS}
