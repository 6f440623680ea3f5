"""What a transaction leaves on its session, for callers that would count on it. No I/O.

The reset undoes all of it. A single call that ends holding an advisory lock is therefore refused,
and a `VirtualSession` is told what it had. Only the server knows what is left after savepoints,
SET LOCAL and routines, so we ask it, between COMMIT or ROLLBACK and the reset.
"""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._config import BeginOptions, VirtualSession
from .._errors import PoolError
from .._protocol import messages
from .._routes import ON_PRIMARY
from .._sql import CUSTOM_NAME, Effect, SqlTraits, as_name, custom_names_in

_LONGEST_SEARCHED = 64 * 1024
_LONGEST_SETTING_NAME = 256
_MOST_WORDS = 1000
_WORD = re.compile(r"[^\W\d][\w$]*+(?>\.[^\W\d][\w$]*+)*+")

_WROTE = messages.command(
    "SELECT 'wrote', '', '' WHERE pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL"
)
_LOCKS = messages.command(f"""{ON_PRIMARY}SELECT 'lock', '', '' FROM pg_catalog.pg_lock_status()
    WHERE locktype = 'advisory' AND pid = pg_catalog.pg_backend_pid()""")
_HIDING_TABLES = messages.command(f"""{ON_PRIMARY}SELECT 'table', temporary.relname, ''
    FROM pg_catalog.pg_class temporary JOIN pg_catalog.pg_class hidden USING (relname)
    JOIN pg_catalog.pg_namespace schema ON schema.oid = hidden.relnamespace
    WHERE temporary.relnamespace = pg_catalog.pg_my_temp_schema() AND temporary.relkind <> 'i'
    AND hidden.relpersistence <> 't' AND nspname = ANY (pg_catalog.current_schemas(false))""")
_BUILT_IN_SETTINGS = messages.command(f"""{ON_PRIMARY}SELECT 'set', name, setting
    FROM pg_catalog.pg_show_all_settings() WHERE source = 'session'
    AND name !~ '^(transaction_(isolation|read_only|deferrable)|client_encoding)$'""")
# The server lists neither custom settings nor the role, and does not tell who set them. So we name
# the candidates, and read each again after a reset, which gives its default.
_NAMED_SETTINGS = f"""{ON_PRIMARY}SELECT $1::text, name, pg_catalog.current_setting(name, true)
    FROM pg_catalog.unnest(pg_catalog.string_to_array($2, ' ')) name
    WHERE pg_catalog.current_setting(name, true) IS NOT NULL"""
TO_DEFAULTS = b"".join(
    map(messages.command, ("SET SESSION AUTHORIZATION DEFAULT", "RESET ROLE", "RESET ALL"))
)
_ROLES = ("role", "session_authorization")


def refuse_lost_state(virtual: VirtualSession, traits: SqlTraits, effects: Effect) -> None:
    """Raise if this SQL could count on something that the virtual session no longer has."""
    if virtual.lost_settings:
        raise PoolError(
            "the connection broke before it could tell what a SET had changed, so this statement "
            "would run without that setting; close this Connection or Session, and open another"
        )
    if virtual.lost_unnamed_settings:
        if Effect.SETS_BY_VARIABLE not in effects and "all" not in traits.session_settings:
            raise ValueError(
                "set_config has taken a setting's name from a table, and PostgreSQL cannot list "
                "such settings, so this statement would run without it. Bind the name as an "
                "argument, or make that call first in each transaction; RESET ALL lets you go on"
            )
        virtual.note_unnamed_settings(are_lost=False)
    if virtual.lost_locks:
        if Effect.UNLOCKS_SESSION not in effects:
            raise ValueError(
                "the advisory lock that was taken here ended with its transaction, so this "
                "statement would run without it. Hold trio_pgpool.open_lock around the work, or "
                "take pg_advisory_xact_lock in each transaction; pg_advisory_unlock lets you go on"
            )
        virtual.unlock(traits.unlocks)
    if traits.makes_temporary:
        virtual.lost_tables.difference_update(traits.names)
    for name in virtual.lost_tables & traits.names:
        raise ValueError(
            f"the temporary table {name} ended with its transaction, so this statement would reach "
            "the ordinary table of that name. Use a temporary table within one transaction"
        )


class Leftovers:
    """The questions for one transaction, and what to make of their answers."""

    def __init__(self, options: BeginOptions) -> None:
        self._options = options
        self._may_lock = self._may_set = self._may_reset = self._may_hide_table = False
        self._shows_lock = self._shows_set = False  # the text itself does, and not only a routine
        self._may_set_by_variable = self._shows_set_by_variable = False
        self._custom_names = {name for name in options.settings if "." in name}
        self._words: set[str] = set()  # a custom name may be one of these after a prefix
        self._is_set: dict[str, bool] = {}  # by name: was its last command a SET, or a RESET?
        self._wrote = self._holds_lock = False

    def note(self, sql: str, traits: SqlTraits, effects: Effect) -> None:
        self._may_lock |= Effect.LOCKS_SESSION in effects
        self._shows_lock |= Effect.LOCKS_SESSION in traits.effects
        if self._options.virtual is None:
            return
        self._may_hide_table |= traits.makes_temporary
        if Effect.SETS_SESSION in effects:
            self._may_set = True
            self._may_reset |= Effect.RESETS in effects
            self._shows_set |= Effect.SETS_SESSION in traits.effects
            self._may_set_by_variable |= Effect.SETS_BY_VARIABLE in effects
            self._shows_set_by_variable |= Effect.SETS_BY_VARIABLE in traits.effects
            text = sql[:_LONGEST_SEARCHED].replace('"', "")
            self._custom_names |= custom_names_in(text)
            self._note_words(text)
            for name, is_set in traits.session_settings.items():
                if name == "all":
                    names = {*self._is_set, *self._options.settings}.difference(_ROLES)
                else:  # a change of the session's user also drops its role
                    names = {name, "role"} if name == "session_authorization" else {name}
                self._is_set |= dict.fromkeys(names, is_set)

    def note_arguments(self, args: Sequence[Any]) -> None:
        """A setting's name may be bound, as in `set_config($1, $2, false)`, or a part of one."""
        for value in args if self._may_set else ():
            items = value if isinstance(value, list | tuple | dict) else [value]
            for item in itertools.islice(items, _MOST_WORDS):
                if isinstance(item, str):
                    self._note_words(item)
                    if len(item) <= _LONGEST_SETTING_NAME and CUSTOM_NAME.fullmatch(item):
                        self._custom_names.add(item)

    def _note_words(self, text: str) -> None:
        if (room := _MOST_WORDS - len(self._words)) > 0:
            self._words.update(_WORD.findall(text[:_LONGEST_SEARCHED])[:room])

    def questions(self, *, committed: bool, routines_set: Iterable[str]) -> tuple[bytes, bytes]:
        """The commands to send before the COMMIT or ROLLBACK, and those to send after it."""
        locks = _LOCKS if self._may_lock else b""
        if self._options.virtual is None:
            return (_WROTE, locks) if locks and committed else (b"", b"")
        tables = _HIDING_TABLES if self._may_hide_table and committed else b""
        if not (self._may_set and committed):
            return b"", locks + tables
        custom = {*self._custom_names, *routines_set, *(n for n in self._is_set if "." in n)}
        prefixes = {name for name in custom if name.endswith(".")}
        custom = custom - prefixes | {word for word in self._words if "." in word}
        custom |= {prefix + word for prefix in prefixes for word in self._words}
        names = " ".join({*map(_folded, custom), *_ROLES})
        now, default = (
            messages.command(_NAMED_SETTINGS, kind, names) for kind in ("now", "default")
        )
        return b"", locks + tables + _BUILT_IN_SETTINGS + now + TO_DEFAULTS + default

    def answered(self, rows: list[list[str]], pooler_parameters: Mapping[str, str]) -> None:
        # Behind some poolers, the commands in front of COMMIT give rows too.
        rows = [row for row in rows if len(row) == 3]
        found: dict[str, dict[str, str]] = {"table": {}, "set": {}, "now": {}, "default": {}}
        for kind, name, value in rows:
            found.setdefault(kind, {})[_folded(name)] = value
        self._wrote, self._holds_lock = "wrote" in found, "lock" in found
        if (virtual := self._options.virtual) is None:
            return
        locks = sum(kind == "lock" for kind, _, _ in rows)
        virtual.lose(locks=locks, tables=map(as_name, found["table"]))
        if not found["now"]:
            return
        # A pooler applies some parameters with SET, so these only look as if the caller had.
        defaults = found["default"] | {n.lower(): v for n, v in pooler_parameters.items()}
        applied, lasting = self._options.settings, {}
        for name, value in (found["now"] | found["set"]).items():
            # Even the default value overrides an option, unless a RESET has asked for the option.
            # Of a routine's SETs, we keep only one that clears a custom setting, such as a tenant.
            may_be_set = "." in name or virtual.settings.get(name) == value
            is_set = self._is_set.get(name, may_be_set and not self._may_reset)
            overrides_option = name in applied and is_set
            is_unchanged_option = value == applied.get(name) and name not in virtual.settings
            if (value != defaults.get(name) or overrides_option) and not is_unchanged_option:
                lasting[name] = value
        virtual.replace_settings(lasting)
        if self._may_set_by_variable and not self._has_found_name(found, lasting):
            virtual.note_unnamed_settings(are_lost=True)

    def _has_found_name(self, found: dict[str, dict[str, str]], lasting: dict[str, str]) -> bool:
        """A variable gave a setting's name. Did it come from SQL or arguments that we have seen?"""
        words = set(map(_folded, self._words))
        for name in (found["now"] | found["set"]).keys() - _ROLES:
            if name in words or name.rpartition(".")[2] in words:
                return True
        # One routine may pass the name on to another.
        return not self._shows_set_by_variable and any("." in name for name in lasting)

    def unanswered(self, *, committed: bool) -> None:
        """The link broke, or a question failed. Assume that what the text shows has happened."""
        if (virtual := self._options.virtual) is not None:
            virtual.lose(locks=int(self._shows_lock), settings=self._shows_set and committed)

    def refuse_useless_lock(self) -> None:
        """After a single call's COMMIT, which then has stored nothing."""
        if self._holds_lock and not self._wrote and self._options.virtual is None:
            raise session_lock_refused()


def _folded(name: str) -> str:
    return name.encode().lower().decode()  # PostgreSQL folds only ASCII letters


def session_lock_refused() -> ValueError:
    return ValueError(
        "a session's advisory lock would be gone when this call returns. Take "
        "pg_advisory_xact_lock in `async with pool.transaction()`, or use open_lock"
    )


def session_state_refused(command: str) -> ValueError:
    cure = "pass settings= or role=, to the call or to open_pool"
    if command == "LISTEN":
        cure = "use open_listener"
    elif command not in ("SET", "set_config"):
        cure = "run it in `async with pool.transaction()`, with the statements that need it"
    return ValueError(
        f"{command} alone would have no effect, because the session is reset when this call "
        f"returns; {cure}"
    )
