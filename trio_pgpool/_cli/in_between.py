"""What ``check`` says about a pooler or proxy: what it is, and what it costs."""

from .._connect import ServerInfo

_NOTHING_PREPARED = "nothing stays prepared: the server parses and plans each statement every time"
_NO_AUTOCOMMIT_SETTINGS = "autocommit=True takes no settings and no role"
_LATE_CANCELS = "a cancellation costs its connection, unless the query's error confirms it"
_SLOW_CANCELS = "a cancellation holds its connection for a second per server"
_TWO_TRIPS = "a single read takes two round trips, not one"


def describe(info: ServerInfo, pooled: bool) -> list[str]:
    proxy = info.proxy
    if not (info.behind_pooler or pooled):
        return ["none"]
    names = {"none": "none seen, but pgbouncer=true names one", "unknown": "detected, kind unknown"}
    lines = [names.get(proxy.name, proxy.name), _NOTHING_PREPARED]
    if proxy.dedicates_session:
        lines.append(_SLOW_CANCELS)
    if not proxy.route.confirms_cancels:
        lines += [_NO_AUTOCOMMIT_SETTINGS, _LATE_CANCELS]
    if not proxy.route.orders_cancels:
        lines.append(_TWO_TRIPS)
    return lines
