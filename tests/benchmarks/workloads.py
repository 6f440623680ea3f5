"""The workloads: their SQL, their arguments and the answers that they must give."""

import random
from collections.abc import Callable
from dataclasses import dataclass

CONNECTIONS = 8
TASKS = 32
ROWS = 100_000
TENANTS = 100
LARGE_ROWS = 10_000

SET_TENANT = "select set_config('app.tenant', $1, true)"
TENANT_READ = "select value from tenant_items where id = $1"
READ = "select value from items where id = $1"
READ_RANGE = "select id, value, name from items where id between $1 and $2 order by id"
TENANT_WRITE = "update tenant_items set writes = writes + 1 where id = $1 returning value"
TEN_READS = [f"select value + {n} from items where id = $1" for n in range(10)]

LANES = 2
BATCH_ROWS = 5000

ITEMS = f"""
create table items (id int primary key, value bigint, name text);
insert into items select n, 7 * n, 'item ' || n from generate_series(0, {ROWS - 1}) n;
create table tenant_items (id int primary key, tenant int, value bigint, writes int default 0)
    with (fillfactor = 80);
insert into tenant_items select id, id % {TENANTS}, value from items;
alter table tenant_items enable row level security;
create policy own on tenant_items
    using (tenant = nullif(current_setting('app.tenant', true), '')::int);
create table ticks (symbol text, at timestamptz, price float8, volume bigint);
vacuum (analyze, freeze) items, tenant_items;
"""


def sample(rows):
    """Enough of a large result to check it, first and last row included, at next to no cost."""
    return len(rows), [tuple(row) for row in rows[:: (LARGE_ROWS - 1) // 9]]


def _tenant(rng):
    key = rng.randrange(ROWS)
    if rng.randrange(16) == 0:  # another tenant's row, to prove that the policy is in force
        return (str((key + 1) % TENANTS), key), None
    return (str(key % TENANTS), key), 7 * key


def _single(rng):
    key = rng.randrange(ROWS)
    return (key,), 7 * key


def _five(rng):
    keys = tuple(rng.sample(range(ROWS), 5))
    return (keys,), [7 * key for key in keys]


def _ten(rng):
    keys = tuple(rng.sample(range(ROWS), 10))
    return (keys,), [7 * key + n for n, key in enumerate(keys)]


def _large(rng):
    keys = range(first := rng.randrange(ROWS - LARGE_ROWS), first + LARGE_ROWS)
    rows = [(key, 7 * key, f"item {key}") for key in keys[:: (LARGE_ROWS - 1) // 9]]
    return (first, keys[-1]), (LARGE_ROWS, rows)


@dataclass(frozen=True)
class Workload:
    title: str
    method: str  # of each contender's client
    case: Callable

    def cases(self):
        """(arguments, answer) pairs: the same for every contender, and made before any timing."""
        rng = random.Random(0)
        return [self.case(rng) for _ in range(2000)]


WORKLOADS = {
    "single": Workload("one read", "single", _single),
    "call": Workload("one read with a tenant, as a single call", "tenant_call", _tenant),
    "tenant": Workload("a tenant block with one read", "tenant", _tenant),
    "write": Workload("a tenant block with one write", "tenant_write", _tenant),
    "five": Workload("five reads in a block", "reads", _five),
    "batch": Workload("a batch of ten different reads", "batch", _ten),
    "large": Workload("a 10,000-row result", "large", _large),
}
ROUTES = {
    "direct": "direct",
    "four": "4 tasks",
    "one": "1 task",
    "pgbouncer": "PgBouncer",
    "delayed": "1 ms link",
}
FEWER_TASKS = {"four": 4, "one": 1}  # these two are direct, and never wait for a connection
