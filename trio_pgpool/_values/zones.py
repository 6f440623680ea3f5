"""What a time without a zone means: to this machine, and to the session."""

import functools
import re
import time
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

_POSIX = re.compile(r"(?:<[^>]*>|[A-Za-z]*)([+-]?)(\d{1,2})(?::(\d\d?))?(?::(\d\d?))?")
_HOURS = re.compile(r"[+-]?\d{1,2}(?:\.\d*)?")
_EARLIEST, _LATEST = datetime(1, 1, 4), datetime(9999, 12, 28)  # `timestamp` looks at nearby days
_UNIX_EPOCH = datetime(1970, 1, 1)


def agreed_offset(naive: datetime, session_zone: str) -> timedelta:
    """Python means the machine's zone, and SQL the session's. Raises unless that is the same."""
    moment = min(max(naive, _EARLIEST), _LATEST).replace(microsecond=0)
    ours = moment - _UNIX_EPOCH - timedelta(seconds=moment.timestamp())
    theirs = None
    if (zone := _zone_named(session_zone)) is not None:
        # Where clocks change, PostgreSQL takes the later of the two possible moments.
        theirs = min(zone.utcoffset(moment.replace(fold=fold)) or timedelta() for fold in (0, 1))
    if ours != theirs:
        raise ValueError(
            f"it has no time zone, and this machine's ({'/'.join(dict.fromkeys(time.tzname))}, "
            f"then {timezone(ours)}) is not the session's ({session_zone}"
            f"{'' if theirs is None else f', then {timezone(theirs)}'}). Give an aware datetime"
        )
    return ours


@functools.lru_cache(64)
def _zone_named(name: str) -> tzinfo | None:
    """PostgreSQL's TimeZone, if Python can tell what it is."""
    if name.upper().removeprefix("ETC/") in ("UTC", "GMT"):
        return UTC
    try:
        if _HOURS.fullmatch(name):
            return timezone(timedelta(hours=float(name)))
        if posix := _POSIX.fullmatch(name):  # which counts westwards
            hours, minutes, seconds = (int(part or 0) for part in posix.groups()[1:])
            offset = timedelta(hours=hours, minutes=minutes, seconds=seconds)
            return timezone(offset if posix[1] == "-" else -offset)
    except ValueError:
        return None
    for spelling in () if name == "localtime" else (name, name.title(), name.upper()):
        try:
            return ZoneInfo(spelling)
        except (LookupError, ValueError, OSError):
            continue
    return None
