"""Ways to wait for a state, and to act at an exact moment."""

import inspect
from contextlib import asynccontextmanager

import trio
import trio.testing

from trio_pgpool._config.dsn import parse_dsn

FOREVER = "select pg_sleep(600)"
# The reset's own COMMIT is prepared or comes later in the same write, so this finds the user's.
COMMIT = b"COMMIT"
OTHERS = """
    from pg_stat_activity where datname = current_database()
    and backend_type = 'client backend' and application_name <> 'admin'
"""


def database_of(dsn):
    return parse_dsn(dsn).database


async def until(condition):
    """For states that announce no event, such as the server's own."""
    with trio.fail_after(30):
        while True:
            answer = condition()
            if await answer if inspect.isawaitable(answer) else answer:
                return
            await trio.sleep(0.005)


async def waiting_for(admin, event="PgSleep"):
    await until(lambda: admin.fetchval(f"select count(*) {OTHERS} and wait_event = $1", event))


async def quiet(admin):
    await until(lambda: admin.fetchval(f"select count(*) = 0 {OTHERS} and state <> 'idle'"))


async def all_idle(pool):
    """And reset: the statistics count a connection as idle from a moment earlier."""
    workers = pool._supervisor._workers
    await until(
        lambda: (
            pool.statistics().idle == pool.statistics().size
            and not any(
                worker.checkout or worker.server.databases.are_being_read for worker in workers
            )
        )
    )


async def kill_sessions(admin):
    """Returns once they are gone."""
    pids = [row[0] for row in await admin.fetch(f"select pid {OTHERS}")]
    assert pids
    await admin.execute("select pg_terminate_backend(unnest($1::int[]))", pids)
    await until(lambda: admin.fetchval(f"select count(*) = 0 {OTHERS} and pid = any($1)", pids))


async def stored(pool):
    return [row[0] for row in await pool.fetch("select id from items order by id")]


@asynccontextmanager
async def meanwhile(action, *args):
    """Run `action` beside the block, and raise the block's error without a group."""
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(action, *args)
            yield
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        error = group.exceptions[0]
    else:
        return
    raise error


@asynccontextmanager
async def cancelled_at(moment, *args, then=None):
    """Cancel the block once `await moment(*args)` returns."""
    scope = trio.CancelScope()

    async def cancel():
        await moment(*args)
        scope.cancel()
        if then is not None:
            await trio.testing.wait_all_tasks_blocked()
            then()

    async with meanwhile(cancel):
        with scope:
            yield scope


@asynccontextmanager
async def commit_never_arrives(proxy):
    """Cut the link of the block's first COMMIT, before the server has seen that."""
    hold = proxy.hold_request(COMMIT)

    async def cut():
        await hold.reached()
        hold.cut()

    async with meanwhile(cut):
        yield


@asynccontextmanager
async def held(pool, **options):
    """Have a task named "holder" keep one connection for the length of the block."""
    taken, done = trio.Event(), trio.Event()

    async def holder():
        trio.lowlevel.current_task().name = "holder"
        async with pool.transaction(**options):
            taken.set()
            await done.wait()

    async with meanwhile(holder):
        await taken.wait()
        yield
        done.set()


def cancelled_scope():
    scope = trio.CancelScope()
    scope.cancel()
    return scope
