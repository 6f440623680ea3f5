"""Template databases, and the copy of one that each test gets."""

import contextlib
import hashlib
import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import trio

import trio_pgpool

from .._config import replace_dsn
from ._address import HiddenDsn
from ._run import RemoteRun, Run, administer, drop_database

Migrate = Callable[[str], object]

# Copying the files takes half the work of PostgreSQL 15's default, which writes them to the WAL.
# But it forces two checkpoints, which are cheap only on a server that never waits for its disk.
_HOW_TO_COPY = """select
    current_setting('server_version_num')::int >= 150000 and current_setting('fsync') = 'off',
    exists (select from pg_db_role_setting join pg_database on oid = setdatabase
        where datname = '{}')
"""

# CREATE DATABASE leaves out what ALTER DATABASE has set. FROM CURRENT keeps lists intact.
_COPY_SETTINGS = """
do $$ declare
    who regrole; entry text; name text; value text; before text; target text;
begin
    for who, entry in select setrole, unnest(setconfig) from pg_db_role_setting
        join pg_database on oid = setdatabase where datname = '{template}'
    loop
        name := split_part(entry, '=', 1);
        value := substr(entry, length(name) + 2);
        target := concat(case when who <> 0 then format('role %s in ', who) end, 'database {name}');
        if name in ('role', 'session_authorization') then
            execute format('alter %s set %I to %L', target, name, value);
        else
            before := current_setting(name, true);
            perform set_config(name, value, true);
            execute format('alter %s set %I from current', target, name);
            perform set_config(name, before, true);
        end if;
    end loop;
end $$
"""


def get_template(
    run: Run | RemoteRun, admin: HiddenDsn, migrate: Migrate | None, origin: str
) -> str:
    """Name the template that `migrate` fills. Whoever asks first for this `origin` makes it."""
    key = hashlib.sha256(f"{origin} {admin}".encode()).hexdigest()
    name, error = run.claim_template(key)
    if name is None and error is None:
        try:
            name = _make_template(run, admin, migrate)
        except pytest.skip.Exception as skipped:
            error = str(skipped), True
        except BaseException as failure:
            error = "".join(traceback.format_exception(failure)), False
            if isinstance(failure, KeyboardInterrupt):
                raise
        finally:
            run.settle_template(key, name, error)
    if error is not None:
        reason, skip = error
        if skip:
            pytest.skip(reason)
        pytest.fail(f"could not prepare the template database:\n{reason}", pytrace=False)
    return str(name)


class Copies:
    """One process's copies of one template.

    Logging in costs as much as copying. So the login that drops one test's database also makes the
    next test's, which nobody has connected to when that test gets it.
    """

    def __init__(self, run: Run | RemoteRun, admin: HiddenDsn, template: str) -> None:
        self._run, self._admin, self._template = run, admin, template
        [(self._copies_files, self._has_settings)] = administer(
            admin, _HOW_TO_COPY.format(template)
        )
        self._uses = 0
        self._spare: str | None = None

    @contextlib.contextmanager
    def take(self) -> Iterator[str]:
        """The DSN of a new copy, which is dropped afterwards."""
        run, admin = self._run, self._admin
        name, self._spare = self._spare, None
        if name is None:
            name = run.name_database(admin)
            administer(admin, *self._make(name))
        self._uses += 1
        yield HiddenDsn(replace_dsn(admin, dbname=name))
        # A template that only one test has asked for may never be asked for again.
        spare = run.name_database(admin) if self._uses > 1 else None
        drop_database(admin, name, *(self._make(spare) if spare else ()))
        run.forget_database(name)
        self._spare = spare

    def _make(self, name: str) -> Iterator[str]:
        strategy = " strategy file_copy" if self._copies_files else ""
        yield f'create database "{name}" template "{self._template}"{strategy}'
        if self._has_settings:
            yield _COPY_SETTINGS.format(template=self._template, name=name)


def _make_template(run: Run | RemoteRun, admin: HiddenDsn, migrate: Migrate | None) -> str:
    name = run.name_database(admin)
    try:
        # Unlike template1, template0 can have no session, which would make the copy fail.
        administer(admin, f'create database "{name}" template template0')
    except trio_pgpool.ConnectError:
        run.forget_database(name)
        raise
    if migrate is not None:
        result = migrate(HiddenDsn(replace_dsn(admin, dbname=name)))
        if inspect.isawaitable(result):
            trio.run(_await, result)
    # The same goes for this template, and migration tools leave connections open.
    administer(admin, f'alter database "{name}" allow_connections false')
    administer(
        admin,
        "select pg_terminate_backend(pid) from pg_stat_activity "
        f"where datname = '{name}' and usename = session_user",
    )
    return name


async def _await(awaitable: Any) -> None:
    await awaitable
