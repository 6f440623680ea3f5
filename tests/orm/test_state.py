"""Options, SET, listeners and locks: what a Connection or Session keeps between transactions."""

import pytest
import sqlalchemy as sa
import trio
from sqlalchemy import event, exc, text

import trio_pgpool
from trio_pgpool import open_pool
from trio_pgpool.sqlalchemy import Session, create_engine

from ..support import all_idle, kill_sessions, stored
from .models import Item, Secret
from .test_promises import SECRETS, tenant

MARK = text("select coalesce(current_setting('app.mark', true), '')")
USERS = {"connection": lambda engine, **options: engine.connect(**options), "session": Session}


@pytest.fixture(params=USERS)
def user(request):
    return USERS[request.param]


async def secrets(user):
    return (await user.scalars(SECRETS.order_by(Secret.secret))).all()


def run_on(engine, name, *statements, autocommit=False):
    """Have a listener run them as SQLAlchemy's own recipe does. Gives each run's rows."""
    runs = []

    def listener(raw, *_):
        before, raw.autocommit = raw.autocommit, autocommit
        cursor = raw.cursor()
        for sql in statements:
            cursor.execute(sql)
        runs.append([tuple(row) for row in cursor.fetchall()])
        cursor.close()
        raw.autocommit = before

    event.listen(engine.sync_engine, name, listener, insert=True)
    return runs


async def test_a_set_lasts_across_commits_and_reaches_nobody_else(engine, pool, admin, user):
    await admin.execute("create schema acme")
    async with user(engine) as one:
        await one.execute(text("set search_path to acme, public"))
        await one.commit()
        await one.execute(text("create table made ()"))
        await one.execute(text("set role member; select set_config('app.tenant', 'a', false)"))
        await one.commit()
        async with user(engine) as other:  # on the pool's only connection
            assert await secrets(other) == ["of a", "of b"]
        assert await pool.fetchval("select current_schema") == "public"
        await one.execute(text("set app.tenant = 'b'"))
        await one.rollback()
        assert await secrets(one) == ["of a"]
        await one.execute(text("reset role"))
        await one.commit()
        assert await secrets(one) == ["of a", "of b"]
    assert await admin.fetchval("select to_regclass('acme.made') is not null")


async def test_a_set_lasts_under_autocommit(engine, admin, user):
    await admin.execute("create schema acme; create table acme.mine (id int)")
    engine = engine.execution_options(isolation_level="AUTOCOMMIT")
    async with user(engine, settings={"statement_timeout": "1min"}) as one:
        await one.execute(text("set search_path to acme"))
        await one.execute(text("create index concurrently extra on mine (id)"))
        await one.execute(text("vacuum mine"))
    assert await admin.fetchval("select to_regclass('acme.extra') is not null")


async def test_a_set_outlasts_a_lost_connection(engine, admin, user):
    runs = run_on(engine, "connect", "set app.tenant = 'b'", "set role member")
    async with user(engine) as one:
        await one.execute(text("set app.tenant = 'a'"))
        await one.commit()
        assert await secrets(one) == ["of a"]
        await kill_sessions(admin)
        with pytest.raises(trio_pgpool.ConnectionLost) as caught:
            await secrets(one)
        assert caught.value.connection_invalidated
        await one.rollback()
        assert await secrets(one) == ["of a"]
    assert len(runs) == 1


async def test_a_session_keeps_each_engines_settings_until_it_closes(engine, pool):
    second = create_engine(pool)
    async with Session(engine, binds={Item: second}) as session:
        for close in (session.close, session.reset, session.invalidate):
            await session.execute(text("set app.mark = 'first'"))
            await session.commit()
            assert await session.scalar(MARK, bind_arguments={"mapper": Item}) == ""
            await session.commit()
            async with session.bind.connect() as separate:
                assert await separate.scalar(MARK) == ""
            async with session.begin_nested():
                assert await session.scalar(MARK) == "first"
            await close()
            assert await session.scalar(MARK) == ""


@pytest.mark.parametrize("autocommit", [False, True])
@pytest.mark.parametrize("name", ["connect", "checkout"])
async def test_a_listeners_set_lasts_but_the_options_win(engine, pool, user, name, autocommit):
    sql = [
        "set app.mark = 'set'",
        "set app.tenant = 'b'",
        "reset role",
        "select secret from secrets",
    ]
    runs = run_on(engine, name, *sql, autocommit=autocommit)
    async with user(engine, **tenant("a")) as one:
        for end in (one.rollback, one.commit, one.rollback):
            assert (await one.scalar(MARK), await secrets(one)) == ("set", ["of a"])
            await end()
    assert runs == [[("of a",)]] * (3 if (name, user) == ("checkout", Session) else 1)
    async with user(engine, role="member") as one:
        assert await secrets(one) == ["of b"]
    assert not await pool.fetchval(MARK.text)


async def test_listeners_run_side_by_side_and_share_their_notes(engine):
    async def visit():
        async with Session(engine) as session:
            for _ in range(2):
                seen.append(await session.scalar(MARK))
                await session.commit()

    seen, notes, closed = [], [], []
    run_on(engine, "connect", "set app.mark = 'set'")
    event.listen(engine.sync_engine, "connect", lambda _, record: record.info.update(note=1))
    event.listen(engine.sync_engine, "checkout", lambda _, r, __: notes.append(r.info["note"]))
    event.listen(engine.sync_engine, "close", lambda *_: closed.append(1))
    async with trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(visit)
    assert (seen, notes, len(closed)) == (["set"] * 10, [1] * 10, 5)


async def test_a_listeners_sql_that_could_not_last_is_refused(pg_pool):
    run_on(engine := create_engine(pg_pool), "checkout", "set local role member")
    with pytest.raises(exc.NotSupportedError, match="use plain SET"):
        await engine.connect()
    run_on(engine := create_engine(pg_pool), "connect", "set app.tenant = 'b'")
    async with pg_pool.transaction(**tenant("a")) as tx:
        with pytest.raises(exc.NotSupportedError, match="within="):
            await engine.connect(within=tx)


async def test_nothing_runs_without_the_advisory_lock_that_was_taken(engine, pool, user):
    lock, unlock = text("select pg_advisory_lock(4411)"), text("select pg_advisory_unlock(4411)")
    run_on(engine, "checkout", "set app.mark = 'set'; commit")
    async with user(engine) as one:
        await one.execute(lock)
        await one.execute(sa.insert(Item).values(id=1))
        await one.commit()
        await one.execute(unlock)
        await one.execute(lock)
        await one.commit()
        with pytest.raises(ValueError, match="open_lock"):
            await one.execute(sa.insert(Item).values(id=2))
        await one.execute(unlock)
        await one.execute(sa.insert(Item).values(id=3))
        await one.commit()
    async with user(engine.execution_options(isolation_level="AUTOCOMMIT")) as one:
        with pytest.raises(ValueError, match="open_lock"):
            await one.execute(lock)
            await one.execute(sa.insert(Item).values(id=4))
    assert await stored(pool) == [1, 3]


async def test_an_engines_execution_options_lie_under_its_users(engine, pool, user):
    options = {"settings": {"app.tenant": "a", "app.mark": "set"}, "role": "member"}
    updated = create_engine(pool)
    updated.update_execution_options(**options)
    for one_engine in [
        engine.execution_options(**options),
        engine.execution_options(**tenant("a")).execution_options(settings={"app.mark": "set"}),
        create_engine(pool, execution_options=options),
        updated,
    ]:
        async with user(one_engine) as one:
            assert (await one.scalar(MARK), await secrets(one)) == ("set", ["of a"])
        async with user(one_engine, settings={"app.tenant": "b"}, role=None) as one:
            assert (await one.scalar(MARK), await secrets(one)) == ("set", ["of b"])
    async with user(engine) as one:
        assert await secrets(one) == ["of a", "of b"]
    with pytest.raises(TypeError, match="role must be a str"):
        engine.execution_options(role=1)
    with pytest.raises(TypeError, match="with within="):
        user(updated.execution_options(read_only=True), within=pool.transaction())


async def test_replica_as_an_execution_option_picks_the_replica(pg_dsn):
    replica = trio_pgpool.Server(pg_dsn + "?application_name=replica", replica=True)
    async with open_pool(pg_dsn, replica, size=1) as pool:
        async with create_engine(pool).execution_options(replica=True).connect() as connection:
            assert await connection.scalar(text("show application_name")) == "replica"


async def test_a_connections_options_change_only_between_transactions(engine):
    async with engine.connect() as connection:
        await connection.execute(text("set app.tenant = 'b'"))
        with pytest.raises(exc.InvalidRequestError, match="middle of a transaction"):
            await connection.execution_options(**tenant("a"))
        await connection.commit()
        await connection.execution_options(**tenant("a"))
        assert await secrets(connection) == ["of a"]
        await connection.invalidate()
        await connection.rollback()
        assert await secrets(connection) == ["of a"]
    async with Session(engine, **tenant("a")) as session:
        await session.connection(execution_options=tenant("b"))
        assert await secrets(session) == ["of b"]
        await session.commit()
        assert await secrets(session) == ["of a"]


async def test_a_statements_own_options_are_refused(engine, user):
    async with user(engine, **tenant("a")) as one:
        assert (await one.scalars(SECRETS.execution_options(**tenant("a")))).all() == ["of a"]
        with pytest.raises(exc.InvalidRequestError, match="settings: this holds for a whole"):
            await one.execute(SECRETS.execution_options(**tenant("b")))
        with pytest.raises(exc.InvalidRequestError, match="replica: this holds for a whole"):
            await one.execute(SECRETS, execution_options={"replica": True})


@pytest.mark.skipif(sa.__version__ < "2.1", reason="a Session has no execution_options")
async def test_a_sessions_execution_options_are_its_own(engine):
    async with Session(engine, execution_options=tenant("a")) as session:
        assert await secrets(session) == ["of a"]
        await session.execute(text("set app.tenant = 'b'"))
        await session.commit()
        assert await secrets(session) == ["of b"]


@pytest.mark.usefixtures("steady_catalog")
async def test_nothing_runs_without_a_setting_whose_name_came_from_a_table(engine, pool, user):
    await pool.execute("""
        create table config as select 'app.hidden' as k, '1' as v;
        create function load() returns void language plpgsql as $$ declare one record; begin
            for one in table config loop perform set_config(one.k, one.v, false); end loop;
        end $$;
        create function put(key text, value text) returns text language sql
            return set_config('app.' || key, value, false);
        create function mark() returns text language sql return set_config('app.mark', '2', false);
        create function briefly() returns text language sql
            return (select set_config(k, v, true) from config);
    """)
    await all_idle(pool)  # the pool has read those routines
    hidden = text("select current_setting('app.hidden')")
    for sql in [
        "select set_config(k, v, false) from config",
        "select set_config('app.' || substr(c.k, 5), v, false) from config c",
        "select put(substr(k, 5), v) from config",
        "select load()",
        "do $$ begin perform set_config(k, v, false) from config; end $$",
    ]:
        async with user(engine) as one:
            for _ in range(2):  # as a program does that makes the call in each transaction
                await one.execute(text(sql))
                assert await one.scalar(hidden) == "1"
                await one.commit()
            with pytest.raises((ValueError, exc.StatementError), match="name from a table"):
                await one.scalar(hidden)
            await one.execute(text("reset all"))
            assert not await one.scalar(hidden)
    async with user(engine) as one:
        for sql, value in [
            ("select set_config(cast(:name as text), v, false) from config", "1"),
            ("select put('mark', '')", ""),
            ("select briefly()", ""),
            ("select mark()", "2"),
        ]:
            await one.execute(text(sql), {"name": "app.mark"})
            await one.commit()
            assert (await one.scalar(MARK) or "") == value


async def test_a_setting_lasts_however_its_name_is_put_together(engine, pool, user):
    await pool.execute("""
        create function put(key text, value text) returns text language sql
            return set_config('app.' || key, value, false);
        create function assign(key text) returns void language plpgsql as $$ begin
            execute format('set app.%I = 1', key);
        end $$
    """)
    for sql, value in [
        ("select put(:v, '1')", "mark"),
        ("select assign('mark')", None),
        ("select set_config(key, value, false) from json_each_text(:v)", '{"app.mark": 1}'),
        ("select set_config(name, '1', false) from unnest(cast(:v as text[])) name", ["app.mark"]),
        ("select \"set_config\"('app.mark', '1', not true)", None),
    ]:
        async with user(engine) as one:
            await one.execute(text(sql), {"v": value})
            await one.commit()
            assert await one.scalar(MARK) == "1", sql
    async with user(engine) as one:
        await one.execute(text("update pg_settings set setting = '9216' where name = 'work_mem'"))
        await one.commit()
        assert await one.scalar(text("show work_mem")) == "9MB"


@pytest.mark.parametrize(
    ("name", "body"), [("shop.Ä", "language sql as $$ select {} $$"), ("shop.mark", "return {}")]
)
@pytest.mark.parametrize("committed", [False, True])
async def test_a_setting_that_a_new_function_makes_lasts(engine, name, body, committed):
    body = body.format(f"set_config('{name}', $1, false)")
    async with engine.connect() as one:
        await one.execute(text(f"create function mark(text) returns text {body}"))
        if committed:
            await one.commit()
        await one.execute(text("select mark('set')"))
        await one.commit()
        assert await one.scalar(sa.select(sa.func.current_setting(name))) == "set"


@pytest.mark.parametrize(
    ("change", "question", "reset"),
    [
        ("set app.tenant = ''", "show app.tenant", "reset app.tenant"),
        ("select leave()", "show app.tenant", "reset all"),
        ("set role none", "select current_user", "reset role"),
        ("set role none", "select current_user", "select restore()"),
        ("set app.tenant = 'b'", "show app.tenant", "select restore()"),
        ("set app.tenant = 'b'", "show app.tenant", "do $$ begin reset all; end $$"),
        ("set session authorization postgres", "select current_user", "reset role"),
    ],
)
async def test_a_set_to_the_default_overrides_an_option_until_a_reset(
    engine, pool, user, change, question, reset
):
    await pool.execute("""
        create function leave() returns void language sql as $$ set app.tenant = '' $$;
        create function restore() returns void language sql as $$ reset app.tenant; reset role $$
    """)
    async with user(engine, **tenant("a")) as one:
        by_option = await one.scalar(text(question))
        await one.execute(text(change))
        changed = await one.scalar(text(question))
        assert changed != by_option
        for _ in range(2):
            await one.commit()
            await one.execute(text("set lock_timeout = '9s'"))
            assert await one.scalar(text(question)) == changed
        await one.execute(text(reset))
        await one.commit()
        assert await one.scalar(text(question)) == by_option


async def test_a_long_literal_beside_a_set_is_searched_once(engine):
    """Searching it from each of its characters would take an hour."""
    digits = "ab" * 30_000
    async with engine.connect() as one:
        for number in range(100):
            await one.execute(text(f"set app.mark = '{number}{digits}'"))
        await one.commit()
        assert await one.scalar(MARK) == f"99{digits}"
