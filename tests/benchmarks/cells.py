"""The calls that `calls.py` times. Each is written once, for any client of `jobs/calls_*.py`."""

import itertools
from dataclasses import make_dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import cache
from uuid import UUID

from .checks import expect

# Each column's type, its value in SQL for the row n, and the same in Python.
_START = datetime(2031, 1, 1, tzinfo=UTC)
COLUMNS = {
    "id": ("int8", "n", lambda n: n),
    "name": ("text", "'name ' || n", lambda n: f"name {n}"),
    "at": (
        "timestamptz",
        "'2031-01-01Z'::timestamptz + n * interval '1 s'",
        lambda n: _START + timedelta(seconds=n),
    ),
    "score": ("float8", "n / 4.0", lambda n: n / 4),
    "price": ("numeric", "round(n / 100.0, 2)", lambda n: Decimal(n).scaleb(-2)),
    "token": ("uuid", "lpad(to_hex(n), 32, '0')", lambda n: UUID(int=n)),
    "doc": ("jsonb", """'{"n": ' || n || '}'""", lambda n: {"n": n}),
    "tags": ("int4[]", "array[n, 1, 2]", lambda n: [n, 1, 2]),
    "flag": ("bool", "n % 2 = 0", lambda n: n % 2 == 0),
    "day": ("date", "'2031-01-01'::date + n", lambda n: date(2031, 1, 1) + timedelta(n)),
    "count": ("int4", "n % 100", lambda n: n % 100),
    "note": ("text", "nullif(repeat('x', n % 30), '')", lambda n: "x" * (n % 30) or None),
}
TWO, PLAIN, MIXED = list(COLUMNS)[:2], list(COLUMNS)[:4], list(COLUMNS)
_VALUES = ", ".join(f"({sql})::{kind} as {name}" for name, (kind, sql, _) in COLUMNS.items())
SCHEMA = f"""
    create table source as select {_VALUES} from generate_series(0, 9999) n;
    alter table source add primary key (id);
    analyze source;
    create table sink (like source);
"""
Item = make_dataclass("Item", TWO)


@cache
def rows(count, *names):
    return [tuple(COLUMNS[name][2](n) for name in names) for n in range(count)]


def _select(names):
    return f"select {', '.join(names)} from source where id < $1 order by id"


def _insert(names):
    places = ", ".join(f"${number + 1}" for number in range(len(names)))
    return f"insert into sink ({', '.join(names)}) values ({places})"


# A cell makes one call and checks its result. It returns how many rows it has put into `sink`.


def _read(method, count, names):
    sql = _select(names)

    async def cell(client):
        found = await getattr(client, method)(sql, count)
        last = (found[-1].id, found[-1].name) if method == "into" else tuple(found[-1])
        expect(method, (len(found), last), (count, rows(count, *names)[-1]))

    return cell


async def _fetchval(client):
    expect("fetchval", await client.fetchval("select name from source where id = $1", 7), "name 7")


async def _fetchrow(client):
    found = await client.fetchrow("select * from source where id = $1", 7)
    expect("fetchrow", tuple(found), rows(8, *MIXED)[7])


def _execute(names):
    sql = _insert(names)

    async def cell(client):
        await client.execute(sql, *rows(8, *names)[7])
        return 1

    return cell


async def _script(client):
    await client.execute("insert into sink (id) values (1); insert into sink (id) values (2)")
    return 2


def _executemany(count, names):
    async def cell(client):
        await client.executemany(_insert(names), rows(count, *names))
        return count

    return cell


def _fetchmany(count):
    async def cell(client):
        found = await client.fetchmany("select name from source where id = $1", rows(count, "id"))
        expect("fetchmany", (len(found), found[-1][0]), (count, f"name {count - 1}"))

    return cell


def _copy_records(count, names):
    async def cell(client):
        await client.copy_records(names, rows(count, *names))
        return count

    return cell


@cache
def _csv(count):
    return "".join(f"{number},{name}\n" for number, name in rows(count, *TWO)).encode()


def _copy_in(count):
    async def cell(client):
        await client.copy_in(TWO, _csv(count))
        return count

    return cell


def _copy_out(count):
    async def cell(client):
        found = await client.copy_out(_select(TWO).replace("$1", str(count)))
        expect("COPY's output", found, _csv(count))

    return cell


def _echo(kind, make):
    make = cache(make)

    async def cell(client):
        expect(kind, await client.fetchval(f"select $1::{kind}", make()), make())

    return cell


def _varying(template):
    numbers = itertools.count()

    async def cell(client):
        expect(template, await client.fetchval(template.format(next(numbers)), 7), "name 7")

    return cell


async def _savepoint(client):
    await client.in_savepoint(_insert(TWO), 7, "name 7")
    return 1


def _listen(count):
    async def cell(client):
        sql = "select count(pg_notify($1, n::text)) from generate_series(1, $2::int4) n"
        expect("the last payload", await client.notify_and_receive(sql, count), str(count))

    return cell


async def _open(client):
    expect("a new pool's read", await client.open_and_read("select 1"), 1)


CELLS = {
    "fetchval": _fetchval,
    "fetchrow-mixed": _fetchrow,
    "fetch-10": _read("fetch", 10, TWO),
    "fetch-10-mixed": _read("fetch", 10, MIXED),
    "fetch-10000": _read("fetch", 10_000, TWO),
    "fetch-10000-mixed": _read("fetch", 10_000, MIXED),
    "into-10": _read("into", 10, TWO),
    "into-10000": _read("into", 10_000, TWO),
    "cursor-10": _read("cursor", 10, TWO),
    "cursor-10000": _read("cursor", 10_000, TWO),
    "execute": _execute(PLAIN),
    "execute-mixed": _execute(MIXED),
    "script": _script,
    "savepoint": _savepoint,
    "executemany-10": _executemany(10, PLAIN),
    "executemany-2000": _executemany(2000, PLAIN),
    "executemany-2000-mixed": _executemany(2000, MIXED),
    "fetchmany-10": _fetchmany(10),
    "fetchmany-2000": _fetchmany(2000),
    "copy-records-10": _copy_records(10, PLAIN),
    "copy-records-5000": _copy_records(5000, PLAIN),
    "copy-records-5000-mixed": _copy_records(5000, MIXED),
    "copy-in-10": _copy_in(10),
    "copy-in-10000": _copy_in(10_000),
    "copy-out-10": _copy_out(10),
    "copy-out-10000": _copy_out(10_000),
    "bytea-4mb": _echo("bytea", lambda: bytes(range(256)) * 16384),
    "array-10000": _echo("int8[]", lambda: list(range(10_000))),
    "new-sql": _varying("select name as name_{} from source where id = $1"),
    "new-comment": _varying("select name from source where id = $1 /*traceparent='{}'*/"),
    "listen-1": _listen(1),
    "listen-1000": _listen(1000),
    "open-pool": _open,
}
