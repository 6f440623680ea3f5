"""The guard's reading of SQL, without a server."""

import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trio_pgpool import _sql
from trio_pgpool._sql import Effect, as_subquery, quote_name, quote_text


def result_of(steps):
    while True:
        try:
            next(steps)
        except StopIteration as stop:
            return stop.value


def classify(*arguments):
    return result_of(_sql.classify(*arguments))


seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
awkward = st.lists(
    st.sampled_from(["'", '"', "\\", ";", "commit", "--", "/", "*", "$", "$1", "\n", " ", "e", "("])
).map("".join)


@pytest.mark.parametrize(
    ("sql", "ending"),
    [
        ("commit", "COMMIT"),
        (" \n\tCoMmIt work and chain;", "COMMIT"),
        ("end", "END"),
        ("abort", "ABORT"),
        ("rollback and chain", "ROLLBACK"),
        ("rollback /* to */ work", "ROLLBACK"),
        ("prepare transaction 'x'", "PREPARE TRANSACTION"),
        ("begin; select 1; commit; select 2", "COMMIT"),
        ("select 1; -- note\rcommit", "COMMIT"),
        ("/* a /* nested */ one */commit", "COMMIT"),
        ("select '\\'; commit", "COMMIT"),
        ("select e'\\\\'; commit", "COMMIT"),
        ("select e'a' -- goes on\n'\\''; commit", "COMMIT"),
        ("select date'\\'; commit", "COMMIT"),
        ("select 1 as a$b$; commit; select 1 as c$b$", "COMMIT"),
        ("select $a$ $b$ $a$, $1; end", "END"),
        ("select begin atomic from t; end", "END"),
        ("create function atomic(begin atomic) returns int return 1; end", "END"),
        ("create procedure p() begin atomic select case when a then 1 end; end; end", "END"),
        ("create or replace function f() returns void begin atomic end; commit", "COMMIT"),
    ],
)
def test_an_ending_is_found(sql, ending):
    assert classify(sql).ending == ending


@pytest.mark.parametrize(
    "sql",
    [
        "",
        "select 'a; commit', \"b; commit\", $$; commit$$, $x$ $$; commit $x$ -- ; commit",
        "select /* /* */ ; commit */ case when a then b end",
        "select e'\\'; commit'",
        "rollback to s",
        "rollback transaction to savepoint s",
        "prepare transaction as select 1",
        "do $$ begin commit; end $$",
        "update commits set commit = 1",
        "create function f() returns int begin atomic select 1; select 2; end",
        "select 'never closed; commit",
    ],
)
def test_harmless_sql_passes(sql):
    assert classify(sql).ending is None


@seeded
@given(awkward, st.booleans())
def test_quoted_text_hides_nothing_and_shows_nothing(text, standard):
    hidden = f"select {quote_text(text)}, {quote_name('n' + text)}, $q${text}$q$"
    assert (classify(hidden, standard).ending, classify(hidden, standard).statements) == (None, 1)
    assert classify(hidden + ";commit", standard).ending == "COMMIT"
    assert result_of(as_subquery(hidden + ", $1", ["X"], standard)) == hidden + ", X"


@pytest.mark.parametrize(
    ("sql", "streams"),
    [
        ("copy t (a) from STDIN", True),
        ("select; copy (select 1) to stdout", True),
        ("copy (select * from stdin) to '/file'", False),
    ],
)
def test_copy_with_the_client_is_recognised(sql, streams):
    assert classify(sql).streams is streams


@pytest.mark.parametrize(
    ("sql", "reshapes"),
    [
        ("set local time zone 'UTC'", True),
        ("reset role", True),
        ("select set_config($1, $2, true)", True),
        ("select 1 into temp t", True),
        ("select set_config('app.tenant', $1, true)", False),
        ("update users set role = $1", False),
        ("insert into t select 1", False),
    ],
)
def test_only_sql_that_changes_later_parsing_turns_the_cache_off(sql, reshapes):
    assert (Effect.RESHAPES in classify(sql).effects) is reshapes


def test_what_cannot_be_sent_is_refused():
    for sql, error in [(b"select", TypeError), ("a\0", ValueError), ("\ud800", ValueError)]:
        with pytest.raises(error):
            classify(sql)


@pytest.mark.parametrize(
    "filler", ["select 1;", "(1), ", " ", "-+", "$ ", "/*", "/* a */ ", "-- a\n", "'a' "]
)
def test_long_sql_is_read_in_steps_and_to_its_end(filler):
    many = 500_000 // len(filler)
    sql = "select " + filler * many + "*/" * (many if filler == "/*" else 0) + "; commit"
    assert len(list(_sql.classify(sql))) >= 2
    assert classify(sql).ending == "COMMIT"


def test_a_long_literal_full_of_escapes_takes_little_memory_to_read():
    sql = "select E'" + r"\001" * 250_000 + "'"
    tracemalloc.start()
    try:
        assert classify(sql).statements == 1
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 5 * len(sql)
