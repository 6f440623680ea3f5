"""What may stand between us and the server, and how a login recognises it."""

from collections.abc import Mapping
from typing import NamedTuple

from . import poolers
from .route import Route


class Proxy(NamedTuple):
    name: str
    route: type[Route]
    dedicates_session: bool = False  # each client has its session until it leaves


# None was seen. The route is for when the user says that there is one.
NO_PROXY = Proxy("none", poolers.OtherPooler)
PGBOUNCER = Proxy("PgBouncer", poolers.PgBouncer)
PGPOOL = Proxy("Pgpool-II", poolers.Pgpool, dedicates_session=True)
PGPOOL_RAW = PGPOOL._replace(route=poolers.PgpoolRaw)
NEON = Proxy("Neon", poolers.OtherPooler)
PGDOG = Proxy("PgDog", poolers.InterceptingPooler)
UNKNOWN = Proxy("unknown", poolers.UnknownPooler)

# PgBouncer reports the parameters that it tracks after all others, in an order of its own.
_PGBOUNCER_ORDERS = (
    "client_encoding DateStyle TimeZone standard_conforming_strings application_name",
    "DateStyle client_encoding TimeZone standard_conforming_strings application_name",
)


def recognise_proxy(host: str, reported: Mapping[str, str]) -> Proxy:
    """For one that made up a process id, from the parameters that it reported at login, in order.

    Any question that only PgBouncer answers would leave an error in some log at each login.
    """
    if host.endswith(".neon.tech") or any(name.startswith("neon.") for name in reported):
        return NEON  # also where a PgBouncer stands behind its proxy
    if reported.get("application_name") == "PgDog":
        return PGDOG
    names = " ".join(reported)
    if "." not in names and any(order in names for order in _PGBOUNCER_ORDERS):
        return PGBOUNCER
    return UNKNOWN
