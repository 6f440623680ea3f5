"""A transaction's open savepoints, and whose work a rollback to each would undo. No I/O.

A rollback undoes all that ran since its savepoint. If some of that was another's work, whose call
has already returned normally, the transaction must not commit without it.

Whether a call wrote is judged by the catalog, which may just have changed. So where the work of two
parties has met in a savepoint that is undone, the routines are confirmed before COMMIT.

A savepoint with settings or a role of its own takes no work but its own, since another's statement
would run as the wrong tenant. Likewise, a task from its block is refused once the block has ended.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field

import trio
from trio.lowlevel import Task, current_task

from .._config import VirtualSession

# The savepoints in whose blocks the current task is, or was started.
_inside: ContextVar[tuple[OpenSavepoint, ...]] = ContextVar("trio_pgpool savepoints", default=())


@dataclass(eq=False)
class OpenSavepoint:
    name: str
    is_block: bool  # it is a `tx.savepoint()`, and not a SAVEPOINT in the user's SQL
    owner: VirtualSession | None = None  # the one that made it, if it only joined the transaction
    is_open: bool = True
    # The transaction in which its block's tasks would now run with other settings than its own.
    ended_in: OpenSavepoints | None = None
    owner_wrote: bool = False
    others: set[Task] = field(default_factory=set)  # the tasks with work that is not its own
    readers: set[Task] = field(default_factory=set)  # likewise, but their calls seemed only to read
    settings: dict[str, str] = field(default_factory=dict, repr=False)  # its own, with the role
    earlier_settings: dict[str, str | None] = field(default_factory=dict, repr=False)
    changes_settings: bool = False  # its own differ from the earlier ones

    @property
    def has_only_others_writes(self) -> bool:
        return self.owner is not None and bool(self.others) and not self.owner_wrote

    def close(self, savepoints: OpenSavepoints) -> None:
        """The current task leaves its block. The tasks that were started there stay marked."""
        self.is_open = False
        if self in (inside := _inside.get()):
            _inside.set(tuple(one for one in inside if one is not self))
            self.ended_in = savepoints if self.changes_settings else None

    def override(
        self, settings: dict[str, str], earlier: dict[str, str | None], *, differ: bool
    ) -> None:
        self.settings, self.earlier_settings, self.changes_settings = settings, earlier, differ

    def end_override(self) -> dict[str, str | None]:
        """Gives the settings to restore."""
        self.changes_settings = False
        return self.earlier_settings

    def note_call(self, joined: VirtualSession | None, *, wrote: bool) -> None:
        if self.owner is not None and joined is self.owner:
            self.owner_wrote |= wrote
        elif self.owner is None and self.is_block:
            if self not in _inside.get():
                self.others.add(current_task())
        else:
            (self.others if wrote else self.readers).add(current_task())

    def lost_work(self) -> Exception | None:
        """Why the transaction cannot go on, now that the current task has rolled back to it."""
        if self.owner is not None and self.others:
            return RuntimeError(
                "a Session(within=tx) was rolled back or closed, which also undid what others "
                "wrote on tx during its transaction; commit the session before you write on tx"
            )
        if self.others - {current_task()}:
            where = "a task from outside its block" if self.is_block else "another task"
            return RuntimeError(f"a savepoint's rollback also undid the work of {where}")
        return None


class OpenSavepoints:
    def __init__(self) -> None:
        self._stack: list[OpenSavepoint] = []
        self.has_trusted_reads = False

    def enter(self, name: str, owner: VirtualSession | None) -> OpenSavepoint:
        savepoint = OpenSavepoint(name, is_block=True, owner=owner)
        if owner is None:
            _inside.set((*(outer for outer in _inside.get() if outer.is_open), savepoint))
        self._stack.append(savepoint)
        return savepoint

    def innermost_block(self) -> OpenSavepoint | None:
        return next((one for one in reversed(self._stack) if one.is_block), None)

    @property
    def settings(self) -> dict[str, str]:
        return {name: value for one in self._stack for name, value in one.settings.items()}

    def innermost_with_settings(self) -> OpenSavepoint | None:
        return next((one for one in reversed(self._stack) if one.changes_settings), None)

    def check_caller(self, joined: VirtualSession | None) -> None:
        """Refuse a call that would run with settings which are not meant for it."""
        if any(one.ended_in is self for one in _inside.get()):
            raise RuntimeError(
                "this task was started inside a savepoint with its own settings or role, which "
                "has ended, so the call would run without them; wait for the task inside that block"
            )
        savepoint = self.innermost_with_settings()
        if savepoint is None:
            return
        if savepoint.owner is None and savepoint not in _inside.get():
            raise trio.BusyResourceError(
                "another task is in a savepoint with other settings or another role, which this "
                "call would run with; wait until that task has left the savepoint's block"
            )
        if savepoint.owner is not None and joined is not savepoint.owner:
            raise trio.BusyResourceError(
                "a Session(within=tx) with other settings or another role is in a transaction, "
                "and this call would run with those; commit or close that session first"
            )
        if joined is not None and savepoint.owner is None:
            outer = self._stack[: self._stack.index(savepoint)]
            if any(one.owner is joined and one.settings for one in outer):
                raise trio.BusyResourceError(
                    "this session has its own settings or role, but the call would run with "
                    "those of a savepoint that was entered since; leave that savepoint first"
                )

    def note_undo(self, savepoint: OpenSavepoint) -> None:
        if savepoint.owner is not None:
            self.has_trusted_reads |= bool(savepoint.readers or savepoint.others)
        else:
            self.has_trusted_reads |= bool(savepoint.readers - {current_task()})

    def leave(self, block: OpenSavepoint) -> None:
        del self._stack[self._stack.index(block) :]

    def note_call(
        self, joined: VirtualSession | None, commands: Iterable[tuple[str, str]], *, wrote: bool
    ) -> Exception | None:
        """`commands` are those about savepoints in the call's SQL. Gives what they have lost."""
        lost = None
        for command, name in commands:
            named = [one for one in self._stack if one.name == name and not one.is_block]
            if command == "savepoint":
                self._stack.append(OpenSavepoint(name, is_block=False))
            elif named:
                position = self._stack.index(named[-1])
                if command == "rollback":
                    self.note_undo(named[-1])
                    lost = lost or named[-1].lost_work()
                    if any(one.settings for one in self._stack[position:]):
                        lost = RuntimeError("a ROLLBACK TO undid an open savepoint's settings")
                    position += 1  # it stays, unlike those that were made after it
                # A block stays on the stack until it is left, and the server then refuses it.
                self._stack[position:] = [one for one in self._stack[position:] if one.is_block]
        for savepoint in self._stack:
            savepoint.note_call(joined, wrote=wrote)
        return lost
