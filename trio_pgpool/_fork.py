"""A child process inherits its parent's pools, and must leave their connections alone."""

import os
import weakref
from typing import Protocol


class ForkAware(Protocol):
    def forked(self) -> None:
        """Called in the child, whichever thread has forked. It must not call Trio."""


_fork_aware: weakref.WeakSet[ForkAware] = weakref.WeakSet()
tell_of_forks = _fork_aware.add


def _tell_all() -> None:
    for one in list(_fork_aware):
        one.forked()


os.register_at_fork(after_in_child=_tell_all)


def inherited_by_fork() -> RuntimeError:
    return RuntimeError(
        "this was opened before the process forked, and its connections are the parent's; open "
        "another in each child, as in Celery's worker_process_init or Gunicorn's post_fork"
    )
