"""One transfer, made in each of the ways that the pool offers."""

import contextlib

import asyncpg
import trio

from trio_pgpool import Statement

from .facts import WrongValue
from .rig import ACCOUNTS, TENANTS

_INSPECT = "select inspect($1)"
_TRANSFER = "select transfer($1, $2, $3, $4, $5, $6)"
_RECORD = "insert into transfers values ($1, $2, $3, $4, $5)"
_ADD = "update accounts set balance = balance + $2 where id = $1"
_LITTER = [
    "set app.litter = 'left behind'",
    "set lock_timeout = '1h'",
    "select set_config('app.tenant', current_setting('app.tenant'), false)",
    "set role clerk",
    "create temporary table litter (x int)",
    "select nextval('litter_numbers')",
    "select pg_advisory_lock_shared(1)",
    "listen litter",
    "declare litter cursor with hold for select 1",
    "prepare litter as select 1",
]


class ChangedMind(Exception):
    """The caller's own error."""


class WrongRows(Exception):
    """A cursor did not give just the tenant's accounts."""


class Transfer:
    """Each method in `STYLES` returns only if the pool said that the transfer is committed.

    One that chose not to make it returns another outcome, and then nothing may be stored.
    """

    def __init__(self, rng, route, ledger, tenant=None, pause=None):
        self.number = ledger.new_number()
        self.scope = trio.CancelScope()
        self._rng = rng
        self.route = route
        self._pool = route.pool
        self._ledger = ledger
        self._tenant = tenant or rng.randint(1, TENANTS)
        self._settings = {"app.tenant": self._tenant}
        self._payer, self._payee = rng.sample(range(1, ACCOUNTS + 1), 2)
        self._amount = rng.randint(1, 100)
        self._row = self.number, self._tenant, self._payer, self._payee, self._amount
        self._usual_pause = pause or rng.choice([0, 0, rng.uniform(0, 0.02)])
        self._litter = rng.sample(_LITTER, rng.choice([0, 0, 1, 3]))

    @property
    def _pause(self):
        """Time on the server, where a cancel request can land, be it ours or a stray one."""
        return 0.2 if self.route.lingering else self._usual_pause

    async def transaction(self):
        async with self._pool.transaction(settings=self._settings) as tx:
            await self._step_by_step(tx)

    async def run_transaction(self):
        isolation = self._rng.choice(["read_committed", "repeatable_read", "serializable"])
        await self._pool.run_transaction(
            self._step_by_step, settings=self._settings, isolation=isolation
        )

    async def one_statement(self):
        call = self._rng.choice([self._pool.execute, self._pool.fetch, self._pool.fetchval])
        sql = f"{_TRANSFER} from inspect($2)"
        await call(sql, *self._row, self._pause, settings=self._settings)

    async def sometimes_writes(self):
        """A SELECT that the pool has mostly seen only read."""
        function = self._rng.choice(["maybe_transfer", "looks_harmless"])
        # In several spellings, so that the pool has not yet seen each of them write.
        sql = f"select {function}($1, $2, $3, $4, $5, $6, $7) as v{self._rng.randrange(4)}"
        writes = self._rng.random() < 0.4
        arguments = *self._row, self._pause, writes
        found = await self._pool.fetchval(sql, *arguments, settings=self._settings)
        if found != self.number:
            raise WrongValue(f"{function} gave {found!r} for {self.number}")
        return None if writes else "only read"

    async def batch(self):
        await self._pool.batch(self._statements(), settings=self._settings)

    async def submit(self):
        ticket = await self._pool.submit(self._statements(), settings=self._settings)
        # Once accepted it runs on, so only the ticket can tell its fate.
        self.scope.deadline = float("inf")
        with trio.CancelScope(shield=True):
            await ticket.result()

    async def savepoint(self):
        decoy = self._ledger.new_number()
        timeout = trio.CancelScope(relative_deadline=self._rng.uniform(0, 0.02))
        try:
            async with self._pool.transaction(settings=self._settings) as tx:
                await tx.execute(_INSPECT, self._tenant)
                self._ledger.record(decoy, self.route.name, "savepoint", "undone by a savepoint")
                with contextlib.suppress(asyncpg.DivisionByZeroError), timeout:
                    async with tx.savepoint():
                        await tx.execute(_TRANSFER, decoy, *self._row[1:], self._pause)
                        await tx.execute("select 1 / 0")
                async with tx.savepoint():
                    await tx.execute(_TRANSFER, *self._row, self._pause)
                await self._leave_litter(tx)
        except asyncpg.QueryCanceledError:
            # A proxy that delays a cancel request by over 0.2 s lets it hit a later statement of
            # the transaction that sent it (docs/hosted.md). Nothing may be stored then.
            is_late = timeout.cancelled_caught and trio.current_time() > timeout.deadline + 0.2
            if is_late and self.route.forwards_cancels_late:
                return "hit by its own late cancel"
            raise

    async def cursor(self):
        async with self._pool.transaction(settings=self._settings) as tx:
            await tx.execute(_INSPECT, self._tenant)
            wanted = self._rng.choice([3, ACCOUNTS])
            seen = []
            async for row in tx.cursor("select tenant, id from accounts order by id", prefetch=8):
                seen.append(tuple(row))
                if row["id"] == wanted < ACCOUNTS:
                    break
            if seen != [(self._tenant, number + 1) for number in range(wanted)]:
                raise WrongRows(f"tenant {self._tenant} read {seen}")
            await tx.execute(_TRANSFER, *self._row, self._pause)

    async def impatient(self):
        """Gives up about when its statement ends, which leaves a cancel request with no target."""
        async with self._pool.transaction(settings=self._settings) as tx:
            await self._step_by_step(tx)
            self.scope.relative_deadline = self._rng.uniform(0, 0.02)
            # The pool waits 50 ms before it sends a cancel request that a proxy will not confirm.
            await tx.execute("select pg_sleep($1)", self._rng.choice([0.015, 0.065, 0.08]))

    STYLES = (
        transaction,
        run_transaction,
        one_statement,
        sometimes_writes,
        sometimes_writes,
        batch,
        submit,
        savepoint,
        cursor,
        impatient,
    )

    async def _step_by_step(self, tx):
        await tx.execute(_INSPECT, self._tenant)
        await tx.execute(_RECORD, *self._row)
        await tx.execute(_ADD, self._payer, -self._amount)
        await self._leave_litter(tx)
        if self._rng.random() < 0.05:
            raise ChangedMind
        await tx.execute("select pg_sleep($1)", self._pause)
        await tx.execute(_ADD, self._payee, self._amount)

    async def _leave_litter(self, tx):
        for sql in self._litter:
            await tx.execute(sql)

    def _statements(self):
        return [
            Statement(_INSPECT, [self._tenant]),
            Statement(_RECORD, self._row, one_row=True),
            Statement(_ADD, [self._payer, -self._amount], one_row=True),
            Statement("select pg_sleep($1)", [self._pause]),
            *map(Statement, self._litter),
            Statement(_ADD, [self._payee, self._amount], one_row=True),
        ]
