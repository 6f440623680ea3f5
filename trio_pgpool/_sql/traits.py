"""What a piece of SQL would do to its session, told from its text before it is sent.

The reply cannot tell: `ROLLBACK AND CHAIN` drops the tenant yet answers like `ROLLBACK TO`,
and by then the rest of a script has run. This guards against accidents, not hostile SQL.
"""

import functools
import itertools
import re
from dataclasses import dataclass, field

from .._steps import BYTES_PER_STEP, ITEMS_PER_STEP, Steps
from .bodies import (
    NO_EFFECT,
    Effect,
    body_effects,
    copied_columns,
    custom_settings,
    exact_name,
    read_body,
    variable_name_effect,
)
from .lexer import tokens
from .session_settings import custom_names_in, set_config_name, takes_name_from_variable

# Settings that change what a text means when it is parsed: its names, and its literals.
NAMING_SETTINGS = frozenset({"role", "search_path", "session_authorization"})
LITERAL_SETTINGS = frozenset(
    {"array_nulls", "client_encoding", "datestyle", "intervalstyle", "lc_monetary", "timezone"}
    | {"timezone_abbreviations", "transform_null_equals", "xmloption"}
)
# These can change a constant in a routine's plan: a literal, or a value that it has formatted.
CONSTANT_SETTINGS = LITERAL_SETTINGS | {
    *("bytea_output", "default_text_search_config", "extra_float_digits", "lc_numeric"),
    *("lc_time", "xmlbinary"),
}
# Any other of PostgreSQL's own may shape a plan, but for these, which often vary by request.
_IGNORED_BY_PLANS = frozenset(
    {"application_name", "constraints", "idle_in_transaction_session_timeout", "lock_timeout"}
    | {"statement_timeout", "synchronous_commit", "transaction", "transaction_timeout"}
)

LONGEST_CACHED = 16 * 1024

_DDL = frozenset({"alter", "create", "drop", "import"})
_READS = frozenset({"select", "table", "values", "with", "("})
_WRITES = frozenset({"delete", "insert", "merge", "update"})
_NOT_IN_A_READ = _WRITES | {"into", "share", "uescape"}  # the last can hide any name
_SESSION_LOCKS = frozenset(
    f"pg_{tries}advisory_lock{shared}" for tries in ("", "try_") for shared in ("", "_shared")
)
_UNLOCKS = frozenset(f"pg_advisory_unlock{kind}" for kind in ("", "_all", "_shared"))
_TEMPORARY = frozenset({"temp", "temporary"})
# A query that has no other names than these and its aliases does nothing but call them.
_STATE_FUNCTIONS = frozenset({"set_config", "setseed"})
_BESIDE_STATE_FUNCTIONS = frozenset(
    {"select", "pg_catalog", "as", "cast", "true", "false", "null", "text", "varchar", "bool"}
    | {"boolean", "float8", "int", "integer", "bigint", "uuid", "from", "values"}
)
# The first word of SET's special forms, and the setting that each changes.
_SET_FORMS = {"authorization": "session_authorization", "schema": "search_path", "time": "timezone"}
_RESHAPING_TARGETS = (
    NAMING_SETTINGS | CONSTANT_SETTINGS | {"all", "authorization", "names", "schema", "time", "xml"}
)
_WITHOUT_SNAPSHOT = frozenset(
    {"begin", "listen", "lock", "notify", "reset", "savepoint", "set", "show", "unlisten"}
)
_NEVER_A_SNAPSHOT = _WITHOUT_SNAPSHOT | {"checkpoint", "release", "rollback", "start"}
_SETTING_COMMANDS = frozenset({"set", "reset", "begin", "start"})
_ACCESS_WORDS = frozenset({"only", "write", "transaction_read_only"})
_MOMENT = re.compile(r"\b(?:now|today|tomorrow|yesterday)\b|\\[0-9xu+]")  # or escapes that hide one


@dataclass(slots=True)
class SqlTraits:
    """Facts about one text, which may be a script. Shared through a cache: never change one."""

    statements: int = 0
    ending: str | None = None  # the first command in it that would end a transaction
    opens_transaction: bool = False
    streams: bool = False  # COPY from or to the client
    before_snapshot: bool = False  # starts with a command that takes no snapshot
    takes_snapshot: bool = False  # with any of its commands. One that takes none writes no row
    rolls_back_to_savepoint: bool = False  # starts with ROLLBACK TO
    changes_access: bool = False  # may switch between read-only and read-write
    effects: Effect = NO_EFFECT  # those that the text itself shows
    replans: bool = False  # changes a setting that may shape a plan
    changes_setting: bool = False  # changes one that may stand for a tenant
    cacheable: bool = True  # its description may be remembered
    keeps_plan: bool = True
    is_read: bool = False  # one query, with no clause that writes or locks rows
    writes_rows: bool = False  # has an INSERT, UPDATE, DELETE, MERGE or COPY FROM of its own
    is_atomic: bool = False  # one statement that cannot commit a part of its work
    # It has a parameter in ON CONFLICT's target, which only a plan for one value can match to
    # an index. After five runs of one parsed statement, the server tries a plan for any value.
    needs_custom_plan: bool = False
    only_locks: bool = False  # is one query that does nothing but take a session's advisory lock
    unlocks: int = 0  # how many session locks it releases, if the text tells
    makes_temporary: bool = False
    # The first command of a text that does nothing but leave state for later transactions.
    only_sets_state: str | None = None
    leaves_state: bool = False  # on its session, once its transaction has ended
    has_parameters: bool = False  # outside the definition of a routine or a statement
    names: set[str] = field(default_factory=set)  # all that could name something
    names_in_code: set[str] = field(default_factory=set)  # likewise, in its DO blocks
    # What it returns to the default: the last part of each name, or "all".
    resets: set[str] = field(default_factory=set)
    # For each setting that it changes for the session: was its last command a SET, or a RESET?
    session_settings: dict[str, bool] = field(default_factory=dict)
    savepoints: list[tuple[str, str]] = field(default_factory=list)  # each command, with its name
    # What the routines that it makes copy by %TYPE, and may set for the session.
    copied_columns: set[tuple[str, str]] = field(default_factory=set)
    custom_settings: set[str] = field(default_factory=set)
    ends: list[int] = field(default_factory=list)  # where each statement ends


def shapes_plans(setting: str) -> bool:
    return "." not in setting and setting not in _IGNORED_BY_PLANS


@functools.lru_cache(maxsize=256)
def count_schemas(search_path: str) -> tuple[int, bool]:
    """How many schemas for tables it names, and whether it also has "$user"."""
    names = {name.strip().strip('"') for name in search_path.split(",")}
    return len(names - {"", "$user", "pg_catalog", "pg_temp"}), "$user" in names


def classify(sql: str, standard_strings: bool = True) -> Steps[SqlTraits]:
    if not isinstance(sql, str):
        raise TypeError(f"sql must be a str, not {type(sql).__name__}")
    if b"\0" in sql.encode():
        raise ValueError("sql holds a NUL character, which PostgreSQL cannot receive")
    traits = SqlTraits(cacheable=len(sql) <= LONGEST_CACHED)
    words: list[str] = []  # of the current statement, in lower case; of a long one, both ends
    depth, last_end, next_pause = 0, 0, BYTES_PER_STEP
    in_body = False  # of a BEGIN ATOMIC routine, whose semicolons do not end its CREATE
    in_conflict_target = False
    calls: set[str] = set()  # the current statement's names, less its aliases
    state_commands: list[str | None] = []
    last_name = ""  # as the server reads it, where `words` has lost the case of a quoted one

    def end_statement(end: int) -> None:
        if words:
            _note_statement(words, last_name, traits)
            state_commands.append(_state_command(words, calls))
            traits.ends.append(end)
        words.clear()
        calls.clear()

    for count, (kind, start, end) in enumerate(tokens(sql, standard_strings), 1):
        if not count % ITEMS_PER_STEP:
            del words[8:-8]
            yield
        if kind == "comment":
            continue
        word = sql[start:end].lower()
        if sql[start - 1 : start] == "." and words[:1] in (["set"], ["reset"]) and len(words) < 4:
            words[-1] += "." + word  # the rest of a custom setting's name
            continue
        if word == ";" and depth <= 0 and not in_body:
            end_statement(end)
            continue
        depth += (word == "(") - (word == ")")
        if word == "atomic" and words[-1:] == ["begin"] and not depth:
            in_body = in_body or (words[0] == "create" and _names_a_routine(words))
        elif word == "end" and in_body:
            # The END of a CASE never starts a statement.
            in_body = words[-1] != ";" and words[-2:] != ["begin", "atomic"]
        words.append(word)
        if kind in ("word", "name"):
            last_name = exact_name(sql[start:end])
            traits.names.add(name := last_name.lower())
            is_bare_alias = words[0] == "select" and words[-2:-1] == [")"] and not depth
            is_bare_alias = is_bare_alias and not sql[last_end:start].strip()  # such as a comma
            if words[-2:-1] != ["as"] and not is_bare_alias:
                calls.add(name)
            traits.unlocks += name in _UNLOCKS
            if word in ("conflict", "do"):
                in_conflict_target = words[-2:] == ["on", "conflict"]
        elif kind == "parameter":
            traits.needs_custom_plan |= in_conflict_target
        elif word == "(" and words[-2:-1] in (["set_config"], ['"set_config"']):
            setting = set_config_name(sql, start)
            if words[0] in _DDL:  # it is in a body that runs later
                traits.custom_settings |= custom_names_in(setting or "")
            elif setting is not None:
                traits.effects |= Effect.SETS_SESSION
                traits.session_settings[setting] = True
                if takes_name_from_variable(sql, start):
                    traits.effects |= Effect.SETS_BY_VARIABLE
            else:
                calls.add("local")  # the pool undoes nothing of it
        elif kind == "string" and words[0] in ("create", "do"):
            traits.copied_columns |= copied_columns(sql[start:end])
            traits.custom_settings |= custom_settings(sql[start:end])
            if words[0] == "do":
                names, _ = yield from read_body(_unquoted(sql[start:end]), is_sql=True)
                traits.names_in_code |= names
        _note_word(words, kind, depth, traits)
        last_end = end
        if end >= next_pause:  # a string can be a whole routine
            next_pause = end + BYTES_PER_STEP
            yield
    end_statement(len(sql))
    if state_commands and all(state_commands):
        traits.only_sets_state = state_commands[0]
    if not traits.names.isdisjoint(("pg_advisory_unlock_all", "from")):
        traits.unlocks = 0
    traits.keeps_plan &= not traits.needs_custom_plan
    traits.is_atomic &= traits.statements == 1
    traits.is_read &= traits.is_atomic and _NOT_IN_A_READ.isdisjoint(traits.names)
    if "setseed" in traits.names:
        traits.effects |= Effect.OUTLASTS_RESET
    traits.cacheable &= traits.is_atomic or not traits.effects
    traits.leaves_state |= Effect.OUTLASTS_RESET in traits.effects or not (
        _SESSION_LOCKS.isdisjoint(traits.names) and "set_config" not in traits.names
    )
    if not _UNLOCKS.isdisjoint(traits.names):
        traits.effects |= Effect.UNLOCKS_SESSION
    if not _SESSION_LOCKS.isdisjoint(traits.names):
        traits.effects |= Effect.LOCKS_SESSION
        traits.only_locks = (
            traits.is_read and traits.names <= _SESSION_LOCKS | _BESIDE_STATE_FUNCTIONS
        )
    return traits


def split_script(sql: str) -> Steps[list[str]]:
    """Its statements, each with its semicolon and the comments in front of it."""
    if ";" not in sql:
        return [sql]
    ends = (yield from classify(sql)).ends
    if len(ends) <= 1:
        return [sql]
    return [sql[start:end] for start, end in itertools.pairwise([0, *ends])]


def _unquoted(literal: str) -> str:
    """Near enough to find the names in it."""
    if literal.startswith("$"):
        tag = literal.find("$", 1) + 1
        return literal[tag:-tag]
    if not literal.startswith("'"):  # it has escapes, which stand for quotes or white space
        literal = re.sub(r"\\[^']", " ", literal[1:]).replace("\\'", "''")
    return literal[1:-1].replace("''", "'")


def _state_command(words: list[str], names: set[str]) -> str | None:
    """What to call a statement whose only effect is state that the reset undoes, if it is one."""
    command, *rest = words[:5]
    if command == "set" and rest[:1] not in (["local"], ["transaction"], ["constraints"]):
        return "SET"
    if command in ("listen", "prepare") or (command == "declare" and "hold" in names):
        return command.upper()
    if _makes_temporary(words) and ("as" not in names or _WRITES.isdisjoint(names)):
        return "CREATE TEMPORARY"
    functions = names - _BESIDE_STATE_FUNCTIONS
    return min(functions) if functions and functions <= _STATE_FUNCTIONS else None


def _makes_temporary(words: list[str]) -> bool:
    """The keyword comes before the kind of object. After that, `temp` is an ordinary name."""
    rest = [word for word in words[1:5] if word not in ("or", "replace", "global", "local")]
    return words[0] == "create" and not _TEMPORARY.isdisjoint(rest[:1])


def _note_word(words: list[str], kind: str, depth: int, traits: SqlTraits) -> None:
    """What the last of a statement's words so far tells."""
    command, word = words[0], words[-1]
    if words[-3:-2] == ["set_config"] and word.startswith("'"):
        _note_setting(word.strip("'"), traits)
        traits.changes_access |= word == "'transaction_read_only'"
    elif words[-3:-2] == ["set_config"]:  # the name is computed, so it may be any
        traits.effects |= Effect.RESHAPES
        traits.changes_access = traits.changes_setting = True
    if kind == "string" and command == "do":
        traits.effects |= body_effects(word) | variable_name_effect(word)
    elif kind == "string" and traits.cacheable and _MOMENT.search(word):
        traits.keeps_plan = False  # 'now' would stay the moment of the first use
    elif kind == "parameter":
        traits.has_parameters |= command in _READS or command in _WRITES or command == "call"
    elif word in _WRITES:
        traits.writes_rows |= len(words) == 1 or (command == "with" and words[-2] in ("(", ")"))
    elif word == "from":
        traits.writes_rows |= command == "copy" and not depth
    elif word == "into":
        if command in _READS and words[-2] not in _WRITES:
            traits.effects |= Effect.RESHAPES  # it makes a table
    elif word in _TEMPORARY:
        traits.makes_temporary |= (
            command in _READS and words[-2] == "into" and words[-3] not in _WRITES
        )
    elif word in ("stdin", "stdout"):
        traits.streams |= command == "copy" and not depth and words[-2] in ("from", "to")
    elif word in _ACCESS_WORDS:
        traits.changes_access |= command in _SETTING_COMMANDS


def _note_statement(words: list[str], last_name: str, traits: SqlTraits) -> None:
    command, *rest = words[:4]
    to_savepoint = command == "rollback" and "to" in rest[:2]
    if not traits.statements:
        traits.before_snapshot = command in _WITHOUT_SNAPSHOT
        traits.cacheable &= not traits.before_snapshot  # so it never waits in a pipeline
        traits.cacheable &= command not in ("execute", "fetch")  # their columns are another's
        traits.rolls_back_to_savepoint = to_savepoint
        traits.is_read = command in _READS
        traits.is_atomic = command in _READS or command in _WRITES
    traits.statements += 1
    traits.takes_snapshot |= command not in _NEVER_A_SNAPSHOT
    if to_savepoint or command in ("savepoint", "release"):
        traits.savepoints.append((command, last_name))
    traits.makes_temporary |= _makes_temporary(words)
    if command in ("commit", "end", "abort", "rollback") and not to_savepoint:
        traits.ending = traits.ending or command.upper()
    elif words[:2] == ["prepare", "transaction"] and words[2:3] not in (["as"], ["("]):
        traits.ending = traits.ending or "PREPARE TRANSACTION"
    elif command in ("prepare", "deallocate") or words[:2] == ["discard", "all"]:
        traits.effects |= Effect.OUTLASTS_RESET | Effect.RESHAPES
    if words[:2] == ["discard", "all"]:
        traits.effects |= Effect.SETS_SESSION | Effect.UNLOCKS_SESSION
        traits.session_settings |= {"all": False, "session_authorization": False}
    if command == "update" and "pg_settings" in rest:  # its rule calls set_config
        traits.effects |= Effect.SETS_SESSION | Effect.RESHAPES
    traits.changes_setting |= command == "execute"  # we do not know the statement that it runs
    traits.opens_transaction |= command in ("begin", "start")
    if command in _DDL or command in ("discard", "do"):
        traits.effects |= Effect.RESHAPES
    if command in _DDL and not _makes_temporary(words):
        traits.effects |= Effect.CHANGES_SCHEMA
    traits.leaves_state |= (
        command in ("declare", "listen")
        or (command == "set" and rest[:1] not in (["local"], ["transaction"], ["constraints"]))
        or _makes_temporary(words)
    )
    if command in ("set", "reset"):
        target = [word.strip('"') for word in rest if word not in ("local", "session")]
        _note_setting(setting := "".join(target[:1]), traits)
        if rest[:1] not in (["local"], ["transaction"], ["constraints"]):
            traits.effects |= Effect.SETS_SESSION
            setting = _SET_FORMS.get(setting, setting.replace('"', ""))
            traits.session_settings.pop(setting, None)  # which keeps them in their order
            traits.session_settings[setting] = command == "set" and words[-1] != "default"
    if command == "reset" or (command == "set" and words[-1] == "default"):
        name = next(word for word in reversed(words) if word not in ("default", "to"))
        name = last_part(name).strip('"')
        traits.resets.add("role" if name.endswith("authorization") else name)


def _note_setting(name: str, traits: SqlTraits) -> None:
    if name in _RESHAPING_TARGETS:
        traits.effects |= Effect.RESHAPES
    elif name == "seed":
        traits.effects |= Effect.OUTLASTS_RESET
    traits.replans |= shapes_plans(name)
    traits.changes_setting |= name not in _IGNORED_BY_PLANS or name == "application_name"


def last_part(setting: str) -> str:
    return setting.rpartition(".")[2]


def _names_a_routine(words: list[str]) -> bool:
    kind = words[3:4] if words[1:3] == ["or", "replace"] else words[1:2]
    return kind in (["function"], ["procedure"])
