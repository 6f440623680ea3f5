"""A subclass is stored as its base class holds it, or refused if it evidently means more."""

import ipaddress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import asyncpg
import pytest

from .ways import WAYS, by_argument, by_copy, check_refused, check_stored, make_table


def overriding(base, **answers):
    """A subclass in which these fields and methods give other answers."""
    members = {
        name: (lambda *_, answer=answer: answer) if name.startswith("__") else answer
        for name, answer in answers.items()
    }
    return type("Odd", (base,), members)


class Backwards(list):
    def __iter__(self):
        return reversed(self)


class Lazy(list):
    def __iter__(self):
        return iter([1])


class Keyed:
    def __len__(self):
        return 2

    def __iter__(self):
        return iter(self.keys())

    def __getitem__(self, key):
        return "value"

    def keys(self):
        return ["a", "b"]


class Frame(Keyed):
    columns, shape, __array__ = ["a", "b"], (2, 2), None


class NaTType(datetime):
    def __str__(self):
        return "NaT"


async def test_a_subclass_is_stored_as_its_base_holds_it(pool, dsn):
    await pool.execute("create type pair as (a int, b int)")
    span = overriding(timedelta, days=0, seconds=-600, __deepcopy__=timedelta())
    in_months = overriding(timedelta, months=1, start=None, end=None)
    elsewhere = overriding(timedelta, to_pytimedelta=lambda _: timedelta(hours=2))
    uuid = overriding(UUID, bytes=bytes(16))(int=1)
    for kind, values, texts in [
        ("interval", [span(minutes=-10), in_months(31)], ["-00:10:00", "31 days"]),
        ("interval[]", [[span(minutes=-10), elsewhere()]], ["{-00:10:00,02:00:00}"]),
        ("date", [overriding(date, year=1, day=9)(2031, 5, 4)], ["2031-05-04"]),
        ("time", [overriding(time, hour=9, tzinfo=UTC)(1, 2)], ["01:02:00"]),
        ("timetz", [overriding(time, utcoffset=None)(1, tzinfo=UTC)], ["01:00:00+00"]),
        ("int", [overriding(Decimal, __int__=7)(3), overriding(int, __int__=7)(3)], ["3", "3"]),
        ("float8", [overriding(one, __float__=7.0)(3) for one in (Decimal, float)], ["3", "3"]),
        ("uuid", [uuid], [str(UUID(int=1))]),
        ("inet", [overriding(ipaddress.IPv4Address, __str__="9.9.9.9")(1)], ["0.0.0.1/32"]),
        ("cidr", [overriding(ipaddress.IPv6Network, __str__="::/0")("1::/16")], ["1::/16"]),
        ("int4range", [overriding(asyncpg.Range, lower=0)(1, 5)], ["[1,5)"]),
        ("varbit", [overriding(asyncpg.BitString, __len__=1)("101")], ["101"]),
        ("int[]", [Backwards([Backwards([1, 2]), [3, 4]])], ["{{1,2},{3,4}}"]),
        ("pair", [Backwards([1, 2]), overriding(dict, get=max)(a=1)], ["(1,2)", "(1,)"]),
    ]:
        await check_stored(pool, dsn, kind, values, texts)
    await make_table(pool, "int")
    for way in WAYS[1], WAYS[2], WAYS[4]:
        await way(pool, dsn, [Backwards([1, 2])])
        assert await pool.fetch("delete from t returning n, v") == [(1, 2)]


async def test_a_value_that_means_more_than_it_gives_is_refused(pool, dsn):
    await pool.execute("create type pair as (a text, b text)")
    for kind, value, words in [
        ("interval", overriding(timedelta, months=1)(30), "'1 month'"),
        ("interval", overriding(timedelta, years=1)(365), "'1 month'"),
        ("interval", overriding(timedelta, total_seconds=lambda _: 1)(-1), "negative"),
        ("time", overriding(time, nanosecond=1)(), "nanoseconds"),
        ("timestamp", NaTType(1, 1, 1), "None for NULL"),
        ("interval", NaTType(1, 1, 1), "None for NULL"),
        ("text[]", Frame(), "its columns"),
        ("text[]", [Frame()], "its columns"),
        ("pair", Frame(), "its columns"),
        ("text[]", Keyed(), "its keys"),
        ("int[]", Lazy(), "elsewhere"),
    ]:
        await check_refused(pool, dsn, kind, [value], words, ways=[by_argument, by_copy])
    await pool.execute("drop table t; create table t (n text, v text)")
    for way in WAYS[1], WAYS[2], WAYS[4]:
        with pytest.raises(TypeError, match="its columns"):
            await way(pool, dsn, [Frame()])
