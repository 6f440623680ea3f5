"""Dates, times and intervals, to and from the tuples of integers that asyncpg puts on the wire.

asyncpg's own conversion takes the ends of Python's range for infinity. Here they are the days that
they name. An infinity is read as a subclass that equals such an end, and so is known again.
"""

import functools
import math
import re
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, timezone
from itertools import repeat
from operator import sub
from typing import Any, TypeAlias

import asyncpg

from .converter import Context, Converter, Literal, literal
from .plain import to_datetime, to_time, to_timedelta
from .zones import agreed_offset

Parts: TypeAlias = tuple[int, ...]

TIMESTAMPTZ = 1184
EPOCH = datetime(2000, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)
_NAIVE_EPOCH = datetime(2000, 1, 1)
_EPOCH_DAY = EPOCH.toordinal()
_EPOCH_JULIAN = 2451545
_DAY = 86_400_000_000
# Each infinity, by its sign.
_DATES = {1: (2**31 - 1,), -1: (-(2**31),)}
_STAMPS = {1: (2**63 - 1,), -1: (-(2**63),)}
_INTERVALS = {sign: _DATES[sign] * 2 + _STAMPS[sign] for sign in (1, -1)}
_SPACE = r"[^\w:.+-]"  # the server passes over other punctuation too
_ENDS_WITHOUT_UNIT = re.compile(
    rf"(?:^|{_SPACE})[+-]?[0-9.]+{_SPACE}*(?:ago{_SPACE}*)?$", re.IGNORECASE
)


class InfiniteDate(date):
    __slots__ = ()


class InfiniteDatetime(datetime):
    __slots__ = ()

    def date(self) -> date:
        day = super().date()
        return InfiniteDate(day.year, day.month, day.day) if _infinity(self) else day


class Interval(timedelta):
    """One that a timedelta cannot tell from another, such as a month. It is written as read."""

    parts: Parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _read_interval, (self.parts,)


def _infinity(value: object) -> int:
    """Its sign, or 0. Arithmetic keeps a subclass, so the class alone does not tell."""
    if isinstance(value, float):
        number = float.__float__(value)
        return (number == math.inf) - (number == -math.inf)
    if isinstance(value, InfiniteDate):
        return (value == date.max) - (value == date.min)
    if isinstance(value, InfiniteDatetime):
        naive = value.replace(tzinfo=None)
        return (naive == datetime.max) - (naive == datetime.min)
    return 0


def _write_date(value: Any) -> Parts | Literal:
    if type(value) is not date:
        if isinstance(value, str):
            return literal(value)
        if sign := _infinity(value):
            return _DATES[sign]
        value = to_datetime(value)
        if value.utcoffset() is not None or value.time() != time():
            raise ValueError(
                "the server takes a date here, which has no time and no zone. Give its .date(), "
                "or cast the parameter, as in $1::timestamptz"
            )
    return (value.toordinal() - _EPOCH_DAY,)


def _write_timestamp(value: Any) -> Parts | Literal:
    if type(value) is not datetime:
        if isinstance(value, str):
            return literal(value)
        if sign := _infinity(value):
            return _STAMPS[sign]
        value = to_datetime(value)
    if value.utcoffset() is not None:
        raise ValueError(
            "it has a time zone, and the server takes a `timestamp` without one here. Give a "
            "naive datetime, or use `timestamptz`"
        )
    return ((value - _NAIVE_EPOCH) // MICROSECOND,)


def _write_timestamptz(context: Context, value: Any) -> Parts | Literal:
    if type(value) is not datetime:
        if isinstance(value, str):
            return literal(value)
        if sign := _infinity(value):
            return _STAMPS[sign]
        value = to_datetime(value)
    try:
        return ((value - EPOCH) // MICROSECOND,)
    except TypeError:  # it is naive
        context.note_conversion()
    offset = agreed_offset(value, context.session_zone())
    return ((value - _NAIVE_EPOCH - offset) // MICROSECOND,)


def microseconds_since(epoch: datetime, values: list[datetime]) -> list[int]:
    """Raises TypeError unless all are aware, or all naive, as the epoch is."""
    spans = map(sub, values, repeat(epoch))
    return [(one.days * 86_400 + one.seconds) * 1_000_000 + one.microseconds for one in spans]


def _write_timestamps(epoch: datetime) -> Callable[[list[datetime]], list[Parts]]:
    return lambda values: list(zip(microseconds_since(epoch, values)))


def _write_dates(values: list[date]) -> list[Parts]:
    return list(zip(map(sub, map(date.toordinal, values), repeat(_EPOCH_DAY))))


def _since_midnight(value: time) -> int:
    return ((value.hour * 60 + value.minute) * 60 + value.second) * 10**6 + value.microsecond


def _write_time(value: Any) -> Parts | Literal:
    if isinstance(value, str):
        return literal(value)
    value = to_time(value)
    if value.tzinfo is not None:
        raise ValueError("it has a time zone, and the server takes a `time` without one here")
    return (_since_midnight(value),)


def _write_timetz(value: Any) -> Parts | Literal:
    if isinstance(value, str):
        return literal(value)
    value = to_time(value)
    if (offset := value.utcoffset()) is None or (offset := to_timedelta(offset)).microseconds:
        raise ValueError("a `timetz` needs a fixed offset from UTC, in whole seconds")
    return _since_midnight(value), -offset // timedelta(seconds=1)


def _write_interval(context: Context, value: Any) -> Parts | Literal:
    if isinstance(value, str):
        # A literal takes the unit from its column, such as `interval day`. A parameter cannot.
        if _ENDS_WITHOUT_UNIT.search(value):
            raise ValueError("its last number has no unit. Give one, as in '90 seconds'")
        return literal(value)
    if parts := value.parts if isinstance(value, Interval) else _INTERVALS.get(_infinity(value)):
        version = context.reported["server_version"]
        if parts in _INTERVALS.values() and int(version[:2]) < 17:
            raise ValueError("an infinite interval needs PostgreSQL 17")
        return parts
    return _split(to_timedelta(value))


def _split(value: timedelta) -> Parts:
    """Python holds minus an hour as -1 day +23 hours, which differs on a day of 25 hours."""
    days, microseconds = value.days, value.seconds * 10**6 + value.microseconds
    return (
        (0, days + 1, microseconds - _DAY) if days < 0 < microseconds else (0, days, microseconds)
    )


def _beyond(what: str) -> asyncpg.DataError:
    return asyncpg.DataError(f"the result has {what} that Python cannot hold. Select it as text")


def _read_date(parts: Parts) -> date:
    try:
        return date.fromordinal(parts[0] + _EPOCH_DAY)
    except (OverflowError, ValueError):
        if parts not in _DATES.values():
            raise _beyond("a date") from None
    return InfiniteDate(9999, 12, 31) if parts[0] > 0 else InfiniteDate(1, 1, 1)


def _timestamp_reader(epoch: datetime) -> Callable[[Parts], datetime]:
    def read(parts: Parts) -> datetime:
        try:
            return epoch + MICROSECOND * parts[0]
        except OverflowError:
            if parts not in _STAMPS.values():
                raise _beyond("a timestamp") from None
        end = datetime.max if parts[0] > 0 else datetime.min
        return InfiniteDatetime.combine(end, end.time(), epoch.tzinfo)

    return read


def _read_time(parts: Parts) -> time:
    if parts[0] >= _DAY:
        raise _beyond("the time 24:00")
    clock = (_NAIVE_EPOCH + MICROSECOND * parts[0]).time()
    return clock.replace(tzinfo=timezone(timedelta(seconds=-parts[1]))) if parts[1:] else clock


def _read_interval(parts: Parts) -> timedelta:
    months, days, microseconds = parts
    years, rest = divmod(abs(months), 12)
    try:
        value = timedelta(
            days + (years * 365 + rest * 30) * (-1 if months < 0 else 1), 0, microseconds
        )
    except OverflowError:
        if parts not in _INTERVALS.values():
            raise _beyond("an interval") from None
        value = timedelta.max if days > 0 else timedelta.min
    if _split(value) == parts:
        return value
    interval = Interval(value.days, value.seconds, value.microseconds)
    interval.parts = parts
    return interval


# The texts mean the same under any DateStyle and IntervalStyle.


def _clock(microseconds: int) -> str:
    seconds, fraction = divmod(abs(microseconds), 10**6)
    text = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return f"{text}.{fraction:06}" if fraction else text


def _signed_clock(microseconds: int) -> str:
    return ("-" if microseconds < 0 else "+") + _clock(microseconds)


def _infinite_text(parts: Parts) -> str:
    return "infinity" if parts[0] > 0 else "-infinity"


def _date_text(parts: Parts) -> str:
    return _infinite_text(parts) if parts in _DATES.values() else f"J{parts[0] + _EPOCH_JULIAN}"


def _timestamp_text(parts: Parts) -> str:
    if parts in _STAMPS.values():
        return _infinite_text(parts)
    days, microseconds = divmod(parts[0], _DAY)
    return f"J{days + _EPOCH_JULIAN} {_clock(microseconds)}+00"


def _time_text(parts: Parts) -> str:
    return _clock(parts[0]) + (_signed_clock(-parts[1] * 10**6) if parts[1:] else "")


def _interval_text(parts: Parts) -> str:
    if parts in _INTERVALS.values():
        return _infinite_text(parts)
    return f"{parts[0]:+} months {parts[1]:+} days {_signed_clock(parts[2])}"


def time_types(context: Context) -> dict[int, tuple[Converter, Callable[[Parts], Any]]]:
    """Each type's converter and decoder, by its OID."""
    write_timestamptz = functools.partial(_write_timestamptz, context)
    write_interval = functools.partial(_write_interval, context)
    converter = functools.partial(Converter, takes_text=True)
    return {
        1082: (converter(_write_date, _date_text, (date,), convert_many=_write_dates), _read_date),
        1083: (converter(_write_time, _time_text, (time,)), _read_time),
        1266: (converter(_write_timetz, _time_text, (time,)), _read_time),
        1114: (
            converter(
                _write_timestamp,
                _timestamp_text,
                (datetime,),
                convert_many=_write_timestamps(_NAIVE_EPOCH),
            ),
            _timestamp_reader(_NAIVE_EPOCH),
        ),
        TIMESTAMPTZ: (
            converter(
                write_timestamptz,
                _timestamp_text,
                (datetime,),
                convert_many=_write_timestamps(EPOCH),
            ),
            _timestamp_reader(EPOCH),
        ),
        1186: (converter(write_interval, _interval_text, (timedelta,)), _read_interval),
    }
