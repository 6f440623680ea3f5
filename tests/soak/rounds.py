"""The course of a run: open everything, then strike, heal and audit until the time is up."""

import contextlib
import itertools
import random
from functools import partial

import trio

from trio_pgpool import open_pool
from trio_pgpool.testing import open_fault_proxy

from . import facts, faults, resources
from .bystander import keep_watching
from .callers import keep_reading, keep_transferring
from .failovers import open_failovers
from .leaders import Leaders
from .ledger import Ledger
from .load import load_faults
from .rig import GRACE, MAX_WAITING, PATIENCE, POOL_SIZE, Route
from .stream import LANES, Stream

_CALLERS, _READERS = 5, 2  # for each pool: more than it has connections
_POOL_OPTIONS = {
    "size": POOL_SIZE,
    "grace": GRACE,
    "wait_timeout": 1,
    "max_waiting": MAX_WAITING,
    "health_interval": 0.2,
    "reconnect_delay": (0.02, 0.2),
    "require_server": False,
}
_DIRECT_SESSIONS = "select count(*) from pg_stat_activity where application_name = 'direct'"


async def soak(rig, seconds, seed, report, on_round):
    # Each route's address, what its proxy imitates, and its pool's own options.
    plans = {
        "direct": (rig.server, None, {}),
        "pgbouncer": (rig.bouncer, None, {"max_per_key": 2}),
        "pooler": (rig.server, "pooler", {}),
        "proxy": (rig.server, "proxy", {"idle_timeout": 0.1}),
    }
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        routes = []
        for name, (address, imitate, options) in plans.items():
            if address is None:
                continue
            proxy = await enter(open_fault_proxy(rig.url(address, "app", name), imitate=imitate))
            if imitate:
                proxy.forward_cancels_late(0.02)
            pool = await enter(open_pool(proxy.dsn, **_POOL_OPTIONS, **options))
            settles_at = 0 if "idle_timeout" in options else POOL_SIZE
            routes.append(Route(name, proxy, pool, settles_at, forwards_cancels_late=bool(imitate)))
        lanes_proxy = await enter(open_fault_proxy(rig.url(rig.server, "writer", "lanes")))
        failovers = await enter(open_failovers(random.Random(seed), report))
        await _Rounds(rig, routes, lanes_proxy, failovers, seed, report).run(seconds, on_round)


class _Rounds:
    def __init__(self, rig, routes, lanes_proxy, failovers, seed, report):
        self._rig = rig
        self._routes = routes
        self._lanes_proxy = lanes_proxy
        self._failovers = failovers
        self._report = report
        self._seeds = random.Random(seed)
        self._ledger = Ledger(report)
        self._stream = Stream(self._new_rng(), lanes_proxy, report)
        self._leaders = Leaders(self._new_rng(), rig, routes, report)

    async def run(self, seconds, on_round):
        end = trio.current_time() + seconds
        report = self._report
        early = late = None
        # Outages take up much of a round, so in every other one the server stays up.
        with_outages = itertools.cycle([True, False])
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._stream.run, name="stream")
            await self._heal()
            # Two rounds at least, to have levels to compare.
            while (late is early or trio.current_time() < end) and not report.violations:
                on_round()
                await self._storm(has_outages := next(with_outages))
                if has_outages:
                    await self._failovers.play_round()
                await self._ledger.audit(self._rig)
                await self._leaders.audit()
                await facts.audit(self._rig, report)
                if not (await self._audit_stream() and await self._heal()):
                    break
                late = resources.measure()
                early = early or late
            await self._audit_stream(stop=True)
            nursery.cancel_scope.cancel()
        if early is not None:
            resources.compare(early, late, report)
        for route in self._routes:
            totals = route.pool.statistics()
            for name in "logins", "failed_logins", "connections_lost", "commits_settled":
                report.count("pools", name, route.name, getattr(totals, name))
        report.count("pools", "commits_settled", "lanes", self._stream.verdicts())
        if not report.tables["pools"]["commits_settled"].total():
            report.violation("a COMMIT was left unsettled", "not one has had a verdict")

    def _new_rng(self):
        """One for each task, so that its choices do not depend on the others' timing."""
        return random.Random(self._seeds.random())

    async def _storm(self, with_outages):
        report, stop = self._report, trio.Event()
        for route in self._routes:
            route.has_outages = with_outages
        async with trio.open_nursery() as clients:
            clients.start_soon(self._leaders.run, stop, name="leaders")
            for route in self._routes * _CALLERS:
                arguments = self._new_rng(), route, self._ledger, report, stop
                clients.start_soon(keep_transferring, *arguments, name=f"{route.name} caller")
            for route in self._routes * _READERS:
                arguments = self._new_rng(), route, report, stop
                clients.start_soon(keep_reading, *arguments, name=f"{route.name} reader")
            if self._rig.bouncer:
                clients.start_soon(keep_watching, self._rig, report, stop)
            async with trio.open_nursery() as strikes:
                for target, deck in self._decks(with_outages):
                    strikes.start_soon(faults.strike, self._new_rng(), report, target, deck)
            await trio.sleep(0.3)  # so that what the last fault left behind meets a caller
            stop.set()

    def _decks(self, with_outages):
        for route in self._routes:
            yield route.name, load_faults(self._new_rng(), route, self._ledger, self._report)
        # In the same deck as the restarts, since psql needs a server.
        by_psql = {
            "columns migrated": partial(facts.migrate, self._new_rng(), self._rig),
            "leader deposed": self._leaders.depose,
        }
        yield "server", by_psql | (faults.server_faults(self._rig) if with_outages else {})
        deck = faults.commit_faults(self._lanes_proxy, self._stream.lost_commits)
        if with_outages:
            deck |= faults.link_faults(self._new_rng(), self._lanes_proxy)
        yield "lanes", deck
        for route in self._routes:
            rng = self._new_rng()
            deck = faults.commit_faults(route.proxy, partial(self._lost_commits, route))
            if with_outages:
                deck |= faults.link_faults(rng, route.proxy) | faults.cancel_faults(rng, route)
            yield route.name, deck

    def _lost_commits(self, route):
        """On a loaded machine, the short grace may be over before a verdict."""
        unknown = self._report.figure("transfers", "CommitUnknown", route.name)
        return route.pool.statistics().commits_settled + unknown

    async def _audit_stream(self, stop=False):
        with trio.move_on_after(PATIENCE) as scope:
            await self._stream.settle(stop=stop)
        if scope.cancelled_caught:
            self._report.violation("a caller hung", "the lanes did not drain")
            return False
        await self._stream.audit(self._rig)
        return True

    async def _heal(self):
        """Wait until the pools, the proxies and the server agree on the full size."""
        give_up_at = trio.current_time() + PATIENCE
        while True:
            ((on_server,),) = await self._rig.rows(_DIRECT_SESSIONS)
            counts = {"direct sessions on the server": (int(on_server), POOL_SIZE)}
            counts["lanes' links"] = self._lanes_proxy.sessions, LANES
            for route in self._routes:
                now = route.pool.statistics()
                counts[f"{route.name} size"] = now.size, POOL_SIZE
                counts[f"{route.name} waiting"] = now.tasks_waiting, 0
                counts[f"{route.name} idle"] = now.idle, route.settles_at
                counts[f"{route.name} links"] = route.proxy.sessions, route.settles_at
            wrong = [f"{name}: {n} of {full}" for name, (n, full) in counts.items() if n != full]
            if not wrong:
                return True
            if trio.current_time() > give_up_at:
                self._report.violation("a pool did not return to full size", ", ".join(wrong))
                return False
            await trio.sleep(0.05)
