"""Who holds each connection: for `Pool.holders`, for errors and for the log."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import trio

from .caller import call_site, describe_site, is_installed, suspended_in
from .channel import Receiver
from .checkout import Checkout

_MOST_NAMED = 10
_LONGEST_SQL_IN_A_MESSAGE = 200


@dataclass(frozen=True, kw_only=True)
class Holder:
    """A transaction that has a connection, from :meth:`Pool.holders`.

    Its ``str`` is one line for a log. Neither that nor its ``repr`` shows ``settings``.
    """

    seconds: float
    """How long it has had the connection."""
    where: str
    """The file, line and function of your code that opened the transaction."""
    waiting_at: str | None
    """The file, line and function of your code at which its task waits now, if that is known."""
    task: str
    """The name of the task that opened it."""
    pid: int | None
    """The backend's, as in ``pg_stat_activity``. ``None`` behind a transaction pooler."""
    settings: dict[str, str] = field(repr=False)
    """Those with which it began, the pool's included."""
    role: str | None
    """The role with which it began, or ``None`` for the login's own."""
    sql: str | None
    """Its last statement, without values or comments. ``None`` before the first."""

    def __str__(self) -> str:
        text = f"{self.task!r} for {self.seconds:.1f} s, opened at {self.where}"
        if self.waiting_at not in (None, self.where):
            text += f", now at {self.waiting_at}"
        if self.pid is not None:
            text += f", pid {self.pid}"
        if self.sql is None:
            return f"{text}, no statement yet"
        return f"{text}, last statement: {' '.join(self.sql.split())[:_LONGEST_SQL_IN_A_MESSAGE]}"


def holders_of(workers: Iterable[Receiver], most: int | None = None) -> list[Holder]:
    """Those who have held their connections longest come first."""
    held = [w.checkout for w in workers if w.checkout and not w.checkout.released]
    held.sort(key=lambda checkout: checkout.served_at)
    return [holder_of(checkout) for checkout in held[:most]]


def held_by(workers: Iterable[Receiver]) -> str:
    """The end of a message, with a line for each holder."""
    lines = "".join(f"\n  {holder}" for holder in holders_of(workers, _MOST_NAMED))
    return lines and f"Held by:{lines}"


def holder_of(checkout: Checkout) -> Holder:
    borrower = checkout.borrower
    assert borrower is not None
    if checkout.caller is trio.lowlevel.current_task():
        stack = list(filter(None, [call_site()]))
    else:
        stack = suspended_in(checkout.caller)
    # A single call notes no site, since its task stays in that call while it has the connection.
    opened = checkout.site or next(iter(stack), None)
    # An application that is itself installed is known by the package that opened the transaction.
    own = (site for site in stack if not is_installed(site) or (opened and site[0] == opened[0]))
    waiting = next(own, None)
    settings = dict(borrower.options.settings)
    return Holder(
        seconds=trio.current_time() - checkout.served_at,
        where=describe_site(opened) if opened else "a task that runs the pool's method directly",
        waiting_at=waiting and describe_site(waiting),
        task=checkout.caller.name,
        pid=checkout.worker.backend_pid,
        role=settings.pop("role", None),
        settings=settings,
        sql=borrower.last_statement(),
    )
