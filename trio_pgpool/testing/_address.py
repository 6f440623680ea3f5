"""Where a throwaway server listens, and connection strings that keep out of failure reports."""

import dataclasses
from urllib.parse import quote


class HiddenDsn(str):
    """A connection string that pytest, which prints each argument's ``repr``, cannot show."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "<hidden DSN>"


@dataclasses.dataclass(eq=False, kw_only=True)
class Address:
    #: The loopback address that it listens on.
    host: str
    #: Its TCP port.
    port: int
    #: The superuser's name.
    user: str
    #: The superuser's random password.
    password: str = dataclasses.field(repr=False)

    @property
    def dsn(self) -> str:
        """The superuser's URL for the database ``postgres``."""
        return self.url()

    def url(
        self,
        *,
        user: str | None = None,
        password: str | None = None,
        database: str = "postgres",
        host: str | None = None,
        port: int | None = None,
    ) -> str:
        """Return :attr:`dsn` with some parts replaced. Its ``repr`` hides it.

        :param password: ``""`` leaves the password out.
        :param host: a name, an IP address or the folder of a Unix socket.
        """
        login = quote(self.user if user is None else user, safe="")
        if secret := self.password if password is None else password:
            login += ":" + quote(secret, safe="")
        host = self.host if host is None else str(host)
        host = f"[{host}]" if ":" in host and "/" not in host else quote(host, safe="")
        port = self.port if port is None else port
        return HiddenDsn(f"postgresql://{login}@{host}:{port}/{quote(database, safe='')}")
