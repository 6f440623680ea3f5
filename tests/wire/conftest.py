import pytest
import trio

from trio_pgpool._prepared import catalog, statements

from ..support import database_of


@pytest.fixture
def other(pg_server, pg_dsn):
    """Runs SQL as another program would, so that no pool learns of it."""

    async def run(sql):
        await trio.to_thread.run_sync(lambda: pg_server.sql(sql, database=database_of(pg_dsn)))

    return run


@pytest.fixture
def trusting(steady_catalog, monkeypatch):
    """The second for which a plan is trusted never ends, however slow the machine is."""
    monkeypatch.setattr(statements, "TRUSTED_SECONDS", 3600)


@pytest.fixture
def expired(monkeypatch):
    """Call it to have that second pass."""
    monkeypatch.setattr(statements, "TRUSTED_SECONDS", 3600)
    return lambda: monkeypatch.setattr(statements, "TRUSTED_SECONDS", 0)


@pytest.fixture
def looks(monkeypatch):
    """The looks that have begun, in any pool."""
    begun, start_look = [], catalog.CatalogWatcher.start_look

    def noting(self, **options):
        begun.append(start_look(self, **options))
        return begun[-1]

    monkeypatch.setattr(catalog.CatalogWatcher, "start_look", noting)
    return begun
