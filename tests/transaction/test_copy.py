import functools
import io
import itertools
import sys

import asyncpg
import pytest
import trio
import trio.testing

from trio_pgpool import TransactionAborted, open_pool

from ..support import cancelled_at, stored, until, waiting_for

CSV = b'1,"a,b"\n2,\xc3\xa9\n'


class Pieces:
    """An async iterator that needs no closing."""

    def __init__(self, items):
        self.items, self.taken = iter(items), 0

    def __aiter__(self):
        return self

    async def __anext__(self):
        await trio.lowlevel.checkpoint()  # fails outside Trio
        for item in self.items:
            self.taken += 1
            return item
        raise StopAsyncIteration


@pytest.mark.parametrize("kind", ["bytes", "file", "path", "trio file", "async iterable"])
async def test_copy_in_and_out_take_every_kind_of_source_and_output(pool, tmp_path, kind):
    source_path, output_path = tmp_path / "in", tmp_path / "out"
    source_path.write_bytes(CSV)
    buffer = io.BytesIO()

    async def collect(data):
        await trio.lowlevel.checkpoint()
        buffer.write(data)

    source, output = {
        "bytes": (CSV, collect),
        "file": (io.BytesIO(CSV), buffer),
        "path": (source_path, str(output_path)),
        "trio file": (trio.wrap_file(io.BytesIO(CSV)), trio.wrap_file(buffer)),
        "async iterable": (Pieces([CSV[:3], b"", bytearray(CSV[3:])]), collect),
    }[kind]
    async with pool.transaction() as tx:
        assert await tx.copy_to_table("items", source=source, format="csv") == "COPY 2"
        assert await tx.copy_from_table("items", output=output, format="csv") == "COPY 2"
    assert (output_path.read_bytes() if kind == "path" else buffer.getvalue()) == CSV


async def test_names_are_quoted_and_options_apply(pool):
    await pool.execute('create schema "S s"; create table "S s"."T""t" ("A a" int, "b""" text)')
    names = {"schema_name": "S s", "columns": ['b"', "A a"]}
    output = io.BytesIO()
    async with pool.transaction() as tx:
        await tx.copy_records_to_table(
            'T"t', records=[("x", 1), ("y", 9)], where='"A a" < 5', **names
        )
        await tx.copy_to_table(
            'T"t',
            source=b"h\n\\'|2\n",
            format="csv",
            header=True,
            delimiter="|",
            null="\\'",
            **names,
        )
        await tx.copy_from_table('T"t', output=output, format="csv", force_quote=True, **names)
        with pytest.raises(TypeError, match="timeout"):
            await tx.copy_from_table("items", output=output, timeout=1)
    assert output.getvalue() == b'"x","1"\n,"2"\n'


async def test_the_arguments_of_a_copied_query_stay_data(pool):
    output = io.BytesIO()
    sql = "select $1::text, '$1', $2::int[], $3::int, $4::char(3), 2 -$5 -- $1"
    async with pool.transaction() as tx:
        await tx.copy_from_query(
            sql, "'); $2 \\", [1, 2], None, "abc", -1, output=output, format="csv"
        )
    assert output.getvalue() == b'\'); $2 \\,$1,"{1,2}",,abc,3\n'


@pytest.mark.parametrize("tail", [";", " ;\n;", "; -- done; really", " /* ; */ ; /* done */\n"])
async def test_a_copied_query_may_end_as_a_statement_does(pool, tail):
    output = io.BytesIO()
    async with pool.transaction() as tx:
        await tx.copy_from_query("select array[';']" + tail, output=output)
    assert output.getvalue() == b"{;}\n"


@pytest.mark.parametrize("wrap", [iter, Pieces])
@pytest.mark.parametrize("bad", [("x", "y"), [2**40, "y"], (1,), "ab"])
async def test_the_error_of_a_bad_record_says_which(pool, wrap, bad):
    good = [(n, "x") for n in range(200)]
    with pytest.raises((TypeError, ValueError, asyncpg.DataError), match=r"at record 150\b"):
        async with pool.transaction() as tx:
            await tx.copy_records_to_table("items", records=wrap([*good[:150], bad, *good[150:]]))


async def test_a_copy_cannot_smuggle_in_a_commit(pool):
    async with pool.transaction() as tx:
        with pytest.raises(ValueError, match="COMMIT"):
            await tx.copy_to_table("items", source=b"", where="true; commit")
        with pytest.raises(ValueError, match="not a script"):
            await tx.copy_from_query("select; table items", output=io.BytesIO())
        with pytest.raises(ValueError, match="copy_"):
            await tx.execute("copy items from stdin")


@pytest.mark.parametrize("wrap", [iter, Pieces])
async def test_many_records_arrive_even_from_a_reused_list(pool, wrap):
    def rows(row):
        for row[0] in range(20_000):
            yield row

    async with pool.transaction() as tx:
        assert await tx.copy_records_to_table("items", records=wrap([])) == "COPY 0"
        assert await tx.copy_records_to_table("items", records=wrap(rows([0, "x"]))) == "COPY 20000"
    assert await stored(pool) == list(range(20_000))


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (("x", "y"), asyncpg.DataError),
        ((1, "again"), asyncpg.UniqueViolationError),
        ((-1, "one", "too many"), ValueError),
        ({"id": 1, "note": ""}, TypeError),
    ],
)
async def test_a_bad_record_dooms_the_transaction_and_spares_the_connection(
    pool, proxy, bad, error
):
    good = [(n, "x" * 100) for n in range(20_000)]
    with pytest.raises(TransactionAborted):
        async with pool.transaction() as tx:
            with pytest.raises(error):
                await tx.copy_records_to_table(
                    "items", records=[*good[:10_000], bad, *good[10_000:]]
                )
    async with pool.transaction() as tx:
        await tx.copy_records_to_table("items", records=good[:1])
    assert (await stored(pool), proxy.logins) == ([0], 1)


async def test_an_error_of_the_server_stops_an_endless_source(pool):
    with pytest.raises(asyncpg.InvalidTextRepresentationError):
        async with pool.transaction() as tx:
            await tx.copy_to_table("items", source=Pieces(itertools.repeat(b"x\ty\n" * 1000)))


async def test_the_error_of_an_output_comes_out_and_a_savepoint_survives_it(pool, proxy):
    async def full_disk(data):
        raise OSError("full")

    async with pool.transaction() as tx:
        with pytest.raises(OSError, match="full"):
            async with tx.savepoint():
                await tx.copy_from_query("select generate_series(1, 1e12)", output=full_disk)
        await tx.execute("insert into items values (1)")
    assert (await stored(pool), proxy.logins) == ([1], 1)


async def test_a_slow_output_holds_the_server_back_and_can_be_cancelled(pool, proxy, admin):
    calls = []

    async def stuck(data):
        calls.append(len(data))
        await trio.sleep_forever()

    async def both_are_stuck():
        await until(lambda: calls)
        await waiting_for(admin, "ClientWrite")

    endless = "select generate_series(1, 1e12), repeat('x', 1000)"
    async with cancelled_at(both_are_stuck), pool.transaction() as tx:
        await tx.copy_from_query(endless, output=stuck)
    assert len(calls) == 1
    assert (await stored(pool), proxy.logins) == ([], 1)


@pytest.mark.parametrize("binary", [False, True])
async def test_a_slow_server_holds_the_source_back_and_can_be_cancelled(pool, proxy, admin, binary):
    await pool.execute("""
        create function stall() returns trigger language plpgsql as
            $$ begin perform pg_sleep(600); return new; end $$;
        create trigger stall before insert on items for each row execute function stall()
    """)
    note = "x" * 100_000
    source = Pieces(itertools.repeat((1, note) if binary else f"1\t{note}\n".encode()))

    async def stalled():
        await waiting_for(admin)
        await trio.testing.wait_all_tasks_blocked(0.05)  # never, without back-pressure

    async with cancelled_at(stalled), pool.transaction() as tx:
        if binary:
            await tx.copy_records_to_table("items", records=source)
        else:
            await tx.copy_to_table("items", source=source)
    assert source.taken < 1000
    assert (await stored(pool), proxy.logins) == ([], 1)


async def test_a_copy_that_waits_for_its_source_can_be_cancelled(pool, proxy):
    send, receive = trio.open_memory_channel(1)
    send.send_nowait(b"1\tx\n")
    starved = lambda: receive.statistics().tasks_waiting_receive  # noqa: E731
    async with cancelled_at(until, starved), pool.transaction() as tx:
        await tx.copy_to_table("items", source=receive)
    assert (await stored(pool), proxy.logins) == ([], 1)


async def test_binary_copy_follows_a_change_of_column_type(dsn, admin):
    async with open_pool(dsn, size=1) as pool:
        for n in (1, 2):
            async with pool.transaction() as tx:
                await tx.copy_records_to_table("items", records=[(n,)], columns=["id"])
            await admin.execute("alter table items alter id type float4")  # of the same width
        assert await stored(pool) == [1.0, 2.0]


@pytest.mark.parametrize("is_async", [False, True])
async def test_copy_encodes_a_value_before_its_source_changes_it(pool, is_async):
    def rows():
        value = [0]
        for value[0] in range(100):
            yield (value,)

    async def async_rows():
        for row in rows():
            yield row

    async with pool.transaction() as tx:
        await tx.execute("create table t (x int[])")
        await tx.copy_records_to_table("t", records=async_rows() if is_async else rows())
        assert await tx.fetch("table t") == [([n],) for n in range(100)]


@pytest.mark.parametrize("wrap", [iter, Pieces])
@pytest.mark.parametrize("kind", [TimeoutError, ValueError])
async def test_the_error_of_a_source_of_records_comes_out_as_it_is(pool, wrap, kind):
    def rows():
        yield 1, "a"
        raise kind("mine")

    with pytest.raises(kind, match=r"^mine$"):  # which also matches notes
        async with pool.transaction() as tx:
            await tx.copy_records_to_table("items", records=wrap(rows()))
    assert await stored(pool) == []


async def test_a_copy_takes_no_timeout_but_none(pool):
    async with pool.transaction() as tx:
        for call in [
            functools.partial(tx.copy_records_to_table, "items", records=[]),
            functools.partial(tx.copy_to_table, "items", source=b""),
            functools.partial(tx.copy_from_table, "items", output=io.BytesIO()),
            functools.partial(tx.copy_from_query, "table items", output=io.BytesIO()),
        ]:
            assert await call(timeout=None) == "COPY 0"
            with pytest.raises(TypeError, match="cancel scope"):
                await call(timeout=3)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="template strings are from Python 3.14")
async def test_a_copy_takes_templates(pool):
    names, output = {"column": "id", "value": "it's"}, io.BytesIO()
    query, where = eval('t"select {column:i}, {value} from items", t"{column:i} > 1"', names)
    async with pool.transaction() as tx:
        await tx.copy_records_to_table("items", records=[(1, ""), (2, "")], where=where)
        await tx.copy_to_table("items", source=b"0\ta\n", where=where)
        await tx.copy_from_query(query, output=output)
        with pytest.raises(ValueError, match="no parameters"):
            await tx.copy_to_table("items", source=b"", where=eval('t"note = {value}"', names))
    assert output.getvalue() == b"2\tit's\n"
