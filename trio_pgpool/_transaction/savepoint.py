"""`tx.savepoint()`."""

import trio
from trio.lowlevel import checkpoint, enable_ki_protection

from .. import _session
from .._config import Settings, check_settings
from .open_savepoints import OpenSavepoint
from .state import TransactionState

# Their earlier state cannot be read, and so not restored.
_ONLY_FOR_A_TRANSACTION = ("seed", "transaction_timeout")


class Savepoint:
    def __init__(
        self, state: TransactionState, settings: Settings | None, role: str | None
    ) -> None:
        self._state = state
        self._settings = check_settings(settings, role)
        for name in _ONLY_FOR_A_TRANSACTION:
            if name in self._settings:
                raise ValueError(f"settings: {name} holds for a whole transaction; give it there")
        self._entered: list[OpenSavepoint] = []  # one object may be entered inside itself

    @enable_ki_protection
    async def __aenter__(self) -> None:
        state = self._state
        name = state.new_name()
        state.check_usable()
        try:
            await state.run("savepoint", None, _session.savepoint, name)
        except trio.Cancelled:
            state.replace_abort_cause(None)  # none of its block has run
            raise
        self._open = state.open_savepoints()
        savepoint = self._open.enter(name, state.joined)
        if settings := self._settings:
            in_force = state.options.settings | self._open.settings
            try:
                earlier, differ = await state.run(
                    "set", None, _session.override_settings, settings, in_force
                )
            except BaseException as error:
                savepoint.close(self._open)
                await self._undo(savepoint, error)
                raise
            savepoint.override(settings, earlier, differ=differ)
        self._entered.append(savepoint)

    @enable_ki_protection
    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        state, savepoint = self._state, self._entered.pop()
        savepoint.close(self._open)
        if error is not None:
            return await self._undo(savepoint, error)
        try:
            await checkpoint()
            state.check_usable()
            if self._open.innermost_block() is not savepoint:
                raise RuntimeError("savepoints must be left in the reverse order of entry")
            # At once, and not with the next statement: triggers that COMMIT runs need them too.
            if earlier := savepoint.end_override():
                await state.run("set", None, _session.restore_settings, earlier)
        except BaseException as problem:
            await self._undo(savepoint, problem)
            raise
        self._open.leave(savepoint)
        return state.checkout.session.release_savepoint(savepoint.name)

    async def _undo(self, savepoint: OpenSavepoint, error: BaseException) -> None:
        state, session = self._state, self._state.checkout.session
        if not state.is_open:
            return
        if state.busy or self._open.innermost_block() is not savepoint:
            # Rolling back would undo another task's work behind its back.
            state.abort(error)
            session.abort("tasks used the transaction's savepoints at once", error)
            return
        self._open.leave(savepoint)
        self._open.note_undo(savepoint)
        if savepoint.has_only_others_writes and state.abort_cause is None:
            # There is nothing of the session's own to undo, so the others keep their work.
            session.release_savepoint(savepoint.name)
            return
        # If the session has broken, the next call says so.
        state.replace_abort_cause(savepoint.lost_work())
        if session.state != "broken":
            session.undo_savepoint(savepoint.name)
            state.checkout.request_cleanup()
            await state.wait_for_rollback(error)
