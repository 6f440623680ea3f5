"""The demo's table under row-level security, and its removal."""

import secrets
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import asyncpg
import trio

from .. import Pool, PoolError, TransactionOptions
from .claims import DemoError

_TENANT = "nullif(current_setting('app.tenant', true), '')"
_REMOVAL_SECONDS = 10
_RIGHTS = """
    select rolsuper or rolbypassrls, has_database_privilege(current_database(), 'create')
    from pg_roles where rolname = current_user
"""


@dataclass(frozen=True)
class Scratch:
    table: str
    role: str | None  # for the pools, where the user's own would bypass the policy

    def tenant(self, name: str) -> TransactionOptions:
        return {"settings": {"app.tenant": name}}


@asynccontextmanager
async def open_scratch(pool: Pool) -> AsyncIterator[Scratch]:
    name = f"trio_pgpool_demo_{secrets.token_hex(8)}"
    [(bypasses, own_schema)] = await pool.fetch(_RIGHTS)
    table = f"{name}.orders" if own_schema else name
    create = [
        f"create table {table} (tenant text default {_TENANT}, id int, item text not null,"
        " primary key (tenant, id) deferrable initially deferred)",
        # Without FORCE, the policy would not bind the table's owner.
        f"alter table {table} enable row level security, force row level security",
        f"create policy own_rows on {table} using (tenant = {_TENANT})",
    ]
    drop = [f"drop table if exists {table}"]
    if own_schema:
        create.insert(0, f"create schema {name}")
        drop.append(f"drop schema if exists {name}")
    if bypasses:
        create.append(f"create role {name} nologin role current_user")
        create.append(f"grant select, insert on {table} to {name}")
        if own_schema:
            create.append(f"grant usage on schema {name} to {name}")
        drop.append(f"drop role if exists {name}")

    try:
        await pool.execute(";".join(create))
    except asyncpg.PostgresError as error:  # rolled back, as after a cancellation
        needs = "CREATE on the database or on the current schema"
        if bypasses:
            needs += ", and CREATEROLE since this user bypasses row-level security"
        raise DemoError(
            f"could not make the scratch table: {error.message}. The demo needs {needs}."
        ) from None
    except PoolError:  # perhaps committed
        await _remove(pool, "; ".join(drop))
        raise
    try:
        yield Scratch(table, name if bypasses else None)
    finally:
        removed = await _remove(pool, "; ".join(drop))
    if not removed:
        raise DemoError("the scratch objects were not removed")


async def _remove(pool: Pool, sql: str) -> bool:
    """Reports instead of raising, so as not to hide why the demo ended."""
    cause = f"no answer within {_REMOVAL_SECONDS} s"
    with trio.move_on_after(_REMOVAL_SECONDS, shield=True):
        try:
            await pool.run_transaction(lambda tx: tx.execute(sql))
        except (PoolError, asyncpg.PostgresError) as error:
            cause = str(error)
        else:
            return True
    print(f"Could not clean up ({cause}). Please run: {sql}", file=sys.stderr)
    return False
