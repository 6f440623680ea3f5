"""A primary with a real streaming standby."""

import pytest

from trio_pgpool.testing import temporary_server


def start_pair():
    with temporary_server() as primary:
        primary.sql("create table items (id int)")
        with primary.standby() as standby:
            yield primary, standby


shared_pair = pytest.fixture(start_pair, scope="module")
own_pair = pytest.fixture(start_pair)


@pytest.fixture(scope="module")
def forked():
    """A primary, and its promoted copy."""
    for primary, copy in start_pair():
        copy.promote()
        yield primary, copy
