"""Other clients' limits on a statement's time, as PostgreSQL's ``statement_timeout``."""

import math
import re
from fractions import Fraction

from .parameters import Parameters
from .vendors import TIME_LIMITS

_MILLISECONDS_IN: dict[str, Fraction | int] = {
    "us": Fraction(1, 1000),
    "ms": 1,
    "s": 1000,
    "min": 60_000,
    "h": 3_600_000,
    "d": 86_400_000,
}
_LONGEST = 2**31 - 1  # PostgreSQL refuses more milliseconds
_DURATION = re.compile(
    r"\s*\+?((?:[0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})(?:[eE][+-]?[0-9]{1,3})?)\s*([a-z]*)\s*"
)


def statement_timeout(parameters: Parameters, explicit: str | None) -> str | None:
    """The value to set, or None to leave the `explicit` one as it is.

    Those clients enforce their limit themselves, beside the server's, so the shortest one wins.
    """
    limits = []
    for name, unit in TIME_LIMITS.items():
        if (value := parameters.get(name)) is None:
            continue
        match = _DURATION.fullmatch(value)
        if not match or match[2]:
            words = "seconds" if unit == "s" else "milliseconds"
            raise parameters.error(name, f"must be a number of {words}, or 0 for no limit")
        # Rounding up keeps a tiny limit from becoming 0, which is no limit.
        if milliseconds := math.ceil(Fraction(match[1]) * _MILLISECONDS_IN[unit]):
            limits.append(min(milliseconds, _LONGEST))
    if not limits:
        return None
    if explicit is not None:
        match = _DURATION.fullmatch(explicit)
        if not match or (unit := match[2] or "ms") not in _MILLISECONDS_IN:
            raise ValueError("statement_timeout must be a duration, such as 500ms or 30s")
        if 0 < round(Fraction(match[1]) * _MILLISECONDS_IN[unit]) <= min(limits):
            return None
    return str(min(limits))
