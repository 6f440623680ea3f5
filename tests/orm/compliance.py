"""Runs SQLAlchemy's compliance suite on our dialect, under Trio. See `nox -s compliance`.

The suite is blocking code, so all of pytest runs in one greenlet of the task that has the pool.
The arguments are SQLAlchemy's source archive, and then any for pytest.
"""

import contextlib
import re
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
import trio
from sqlalchemy.dialects import registry
from sqlalchemy.util import greenlet_spawn

from trio_pgpool import open_pool
from trio_pgpool.sqlalchemy._dialect import Dialect
from trio_pgpool.sqlalchemy._waiter import Waiter
from trio_pgpool.testing import temporary_server

FILES = {
    "conftest.py": "from sqlalchemy.testing.plugin.pytestplugin import *",
    "test_suite.py": "from sqlalchemy.testing.suite import *",
    "ours.py": """
from requirements import DefaultRequirements, exclusions

class Requirements(DefaultRequirements):
    # These tests expect a temporary table to outlive its transaction.
    temp_table_reflection = temp_table_reflect_indexes = temp_table_names = exclusions.closed()
    has_temp_table = temporary_views = exclusions.closed()
""",
    "setup.cfg": """
[tool:pytest]
python_classes = *Test
filterwarnings = ignore::pytest.PytestUnknownMarkWarning
[sqla_testing]
requirement_cls = ours:Requirements
profile_file = profiles.txt
""",
}
# Each is expected to fail, by a pattern of its name. If it passes after all, that fails the run.
KNOWN = {
    r"DateTimeCoercedToDateTimeTest.*::test_(null_bound_comparison|round_trip)": (
        "the pool refuses a datetime for a date column, and does not drop its time"
    ),
}


class SuiteDialect(Dialect):
    """The suite makes engines from a URL. By asyncpg's name, we get that driver's exemptions."""

    driver = "asyncpg"
    supports_statement_cache = True
    waiter = None  # set in `main`

    def connect(self, *args, **options):
        """Some tests put a pool class of their own in place of ours, which does this step."""
        self.survey({}, None)
        return super().connect()

    @classmethod
    def import_dbapi(cls):
        return super().import_dbapi()

    @classmethod
    def load_provisioning(cls):
        import sqlalchemy.dialects.postgresql.provision  # noqa: F401


class KnownFailures:
    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session):
        for item in session.items:
            for pattern, reason in KNOWN.items():
                if re.search(pattern, item.nodeid):
                    item.add_marker(pytest.mark.xfail(reason=reason, strict=True))


async def main(dsn, arguments):
    registry.register("postgresql.asyncpg", __name__, SuiteDialect.__name__)
    ours = ["--dburi=postgresql+asyncpg://", "--disable-asyncio", "-q", "--disable-plugin-autoload"]
    async with open_pool(dsn, size=8) as pool:
        SuiteDialect.waiter = Waiter(pool)
        await pool.execute("create schema test_schema; create schema test_schema_2")
        return await greenlet_spawn(pytest.main, [*ours, *arguments], [KnownFailures()])


def prepare(folder, archive):
    for name, content in FILES.items():
        Path(folder, name).write_text(content)
    with tarfile.open(archive) as source:
        (name,) = (name for name in source.getnames() if name.endswith("/test/requirements.py"))
        Path(folder, "requirements.py").write_bytes(source.extractfile(name).read())
    sys.path.insert(0, folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, temporary_server() as server:
        prepare(folder, sys.argv[1])
        with contextlib.chdir(folder):
            sys.exit(trio.run(main, server.url(), sys.argv[2:]))
