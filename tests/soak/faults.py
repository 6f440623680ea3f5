"""The faults. Each says whether it struck, and is tried again until it has."""

from functools import partial

import trio

from .rig import GRACE, PATIENCE

_KILL = """
select count(*) filter (where pg_terminate_backend(pid)) from (
    select pid from pg_stat_activity where usename in ('app', 'writer') order by random() limit 4
) victims
"""


async def strike(rng, report, target, faults):
    """Let each of these faults strike once, in a random order."""
    for name in rng.sample(sorted(faults), len(faults)):
        await trio.sleep(rng.uniform(0.2, 0.6))
        give_up_at = trio.current_time() + PATIENCE
        while not await faults[name]():
            if trio.current_time() > give_up_at:
                report.violation("a fault never happened", f"{name} ({target})")
                return
            await trio.sleep(0.02)
        report.count("faults", name, target)


def server_faults(rig):
    return {
        "sessions killed": partial(_kill, rig),
        "fast restart": partial(_restart, rig, "fast"),
        "immediate restart": partial(_restart, rig, "immediate"),
    }


def link_faults(rng, proxy):
    return {"links frozen": partial(_freeze, rng, proxy), "links cut": partial(_cut, proxy)}


def commit_faults(proxy, lost_commits):
    return {
        "COMMIT lost": partial(_lose_commit, proxy, proxy.hold_request, lost_commits),
        "COMMIT reply lost": partial(_lose_commit, proxy, proxy.hold_reply, lost_commits),
    }


def cancel_faults(rng, route):
    return {"cancel requests delayed": partial(_delay_cancels, rng, route)}


async def _kill(rig):
    return await rig.rows(_KILL) != [["0"]]


async def _restart(rig, mode):
    await trio.to_thread.run_sync(rig.server.restart, mode)
    return True


async def _freeze(rng, proxy):
    if not proxy.sessions:
        return False
    proxy.freeze(new=rng.random() < 0.5)
    await _sleep_around_grace(rng)
    if rng.random() < 0.3:
        proxy.cut()  # what was kept back never arrives
    proxy.thaw()
    return True


async def _cut(proxy):
    if not proxy.sessions:
        return False
    proxy.cut()
    return True


async def _lose_commit(proxy, hold_back, lost_commits):
    """A login and a reset hold the word too, so a cut counts only once a caller has met it.

    On a loaded machine the caller may learn of it only while the next cut is being tried.
    """
    give_up_at, before = trio.current_time() + PATIENCE, None
    while before is None or lost_commits() <= before:
        if trio.current_time() > give_up_at:
            return False
        await trio.sleep(0.2)  # for logins
        if not proxy.sessions:
            continue
        hold = hold_back(b"\0COMMIT")
        reached = await _reached(hold)
        if reached and before is None:
            before = lost_commits()
        hold.cut()
        with trio.move_on_after(2 * GRACE):
            while reached and lost_commits() == before:  # noqa: ASYNC110
                await trio.sleep(0.02)
    return True


async def _delay_cancels(rng, route):
    hold = route.proxy.hold_cancels()
    if reached := await _reached(hold):
        route.lingering = True
        await _sleep_around_grace(rng)
        route.lingering = False
    hold.release()
    return reached


async def _reached(hold):
    with trio.move_on_after(2) as scope:
        await hold.reached()
    return not scope.cancelled_caught


async def _sleep_around_grace(rng):
    await trio.sleep(GRACE * rng.uniform(0.1, 1.6))
