"""The bytes of the commands that begin a transaction: BEGIN and the settings. No I/O."""

import re
from collections.abc import Callable, Iterable

from .._config import BeginOptions, SchemaList
from .._protocol import messages
from .._sql import LONGEST_NAME, quote_text
from .baseline import Baseline

# Phrased to return no row, so that asyncpg can pass over its reply.
_SET_LOCAL = "SELECT WHERE pg_catalog.set_config($1, $2, true) IS NULL"
_SET_SESSION = "SELECT WHERE pg_catalog.set_config($1, $2, false) IS NULL"
# PostgreSQL passes over a schema in `search_path` that is missing, or that the role may not use,
# and would so read the next one's tables. These two functions raise the server's own errors.
_REQUIRE_SCHEMA = """SELECT WHERE CASE WHEN NOT pg_catalog.has_schema_privilege($1::text, 'USAGE')
    THEN pg_catalog.to_regclass(pg_catalog.quote_ident($1) || '.x') IS NULL END"""
# Pgpool-II spreads a transaction's reads over its nodes until it has seen a SET or a write. They
# would then have several snapshots, and could miss the caller's own last commit.
_STAY_ON_PRIMARY = messages.command("SET LOCAL client_encoding TO 'UTF8'")

# SET quotes each of its arguments for these, and so would take a whole list for one name.
_LISTS = ("search_path", "temp_tablespaces", "local_preload_libraries", "session_preload_libraries")
_SPACE = r" \t\n\r\f\v"
_ITEM = rf'[{_SPACE}]*+(?:"((?:[^"]|"")*+)"|([^",{_SPACE}][^,{_SPACE}]*+))[{_SPACE}]*+'


class Opening:
    """On a direct connection, these commands are prepared once, at login."""

    def __init__(self, baseline: Baseline) -> None:
        # Pgpool-II sends a SELECT to one node, and a SET to all that the transaction may use.
        self.needs_set = baseline.proxy.balances
        prepared = () if baseline.pooled else ("BEGIN", _SET_LOCAL, _SET_SESSION, _REQUIRE_SCHEMA)
        self._names = {sql: f"trio_pgpool_begin_{n}" for n, sql in enumerate(prepared)}
        self.preparation = b"".join(messages.parse(*item) for item in self._names.items())
        self._plain_begin = self._run("BEGIN")
        self._set_local = messages.binder(self._names.get(_SET_LOCAL, ""), _SET_LOCAL)
        self._set_session = messages.binder(self._names.get(_SET_SESSION, ""), _SET_SESSION)

    def begin(self, options: BeginOptions, before_snapshot: bool) -> bytes:
        """With no Sync, so that a failure skips the first statement."""
        begin = self._plain_begin if options.begin == "BEGIN" else messages.command(options.begin)
        # set_config binds its values, so they stay out of the SQL that the server shows. But it
        # takes the snapshot, too early for LOCK TABLE or SET TRANSACTION. SET takes none.
        # A virtual session's settings are made for the session, so that after COMMIT they can be
        # compared with what its own SQL has left.
        apply: Callable[[str, str], bytes]
        if before_snapshot or self.needs_set:
            apply = _set_local if options.virtual is None else _set_session
        else:
            apply = self._set_local if options.virtual is None else self._set_session
        if settings := options.settings:
            path = settings.get("search_path")
            # Our prepared commands are planned again under each new search_path, so it goes last,
            # unless a text search configuration is to be found on it.
            is_path_last = path is not None and "default_text_search_config" not in settings
            for name, value in _steps(settings):
                if not (is_path_last and name == "search_path"):
                    begin += apply(name, value)
            if isinstance(path, SchemaList):
                if before_snapshot:  # the check takes a snapshot, so it gets its own transaction
                    begin = self.begin(options, False) + messages.command("ROLLBACK") + begin
                else:
                    begin += self._require_schema(options)
            if is_path_last:
                begin += apply("search_path", settings["search_path"])
        return begin + self.stay_on_primary(options) if self.needs_set else begin

    def stay_on_primary(self, options: BeginOptions) -> bytes:
        """In each flight, since Pgpool-II forgets it at a savepoint's rollback."""
        return b"" if options.replica and options.begin == "BEGIN READ ONLY" else _STAY_ON_PRIMARY

    def session_settings(self, options: BeginOptions) -> bytes:
        """For SQL that runs outside a transaction. The reset undoes them."""
        apply = _set_session if self.needs_set else self._set_session
        steps = [apply(name, value) for name, value in _steps(options.settings)]
        return b"".join(steps) + self._require_schema(options)

    def _require_schema(self, options: BeginOptions) -> bytes:
        path = options.settings.get("search_path")
        return self._run(_REQUIRE_SCHEMA, path.first) if isinstance(path, SchemaList) else b""

    def _run(self, sql: str, *values: str) -> bytes:
        name = self._names.get(sql)
        return messages.bind(name, *values) if name else messages.command(sql, *values)


def _steps(settings: dict[str, str]) -> Iterable[tuple[str, str]]:
    if "transaction_timeout" in settings:
        # Where the role has one too, BEGIN has started its timer, and only 0 stops that.
        return [("transaction_timeout", "0"), *settings.items()]
    return settings.items()


def _set_local(name: str, value: str) -> bytes:
    return _set("SET LOCAL", name, value)


def _set_session(name: str, value: str) -> bytes:
    return _set("SET", name, value)


def _set(command: str, name: str, value: str) -> bytes:
    """A SET that does what set_config would."""
    parts = name.split(".")
    if any(len(part.encode()) > LONGEST_NAME for part in parts):
        raise ValueError(f"settings: a part of {name} is longer than {LONGEST_NAME} bytes")
    items = _split_list(name, value) if name in _LISTS else [value]
    if items is None:  # the server will refuse it in its own words
        return messages.command(_SET_LOCAL, name, value)
    quoted = ".".join('"' + part.replace('"', '""') + '"' for part in parts)
    return messages.command(f"{command} {quoted} TO {', '.join(map(quote_text, items))}")


def _split_list(name: str, value: str) -> list[str] | None:
    """The names in a list, as the server reads them; None if it would not."""
    if re.fullmatch(f"[{_SPACE}]*", value):
        return [""]  # SET cannot say "no name", and no schema has an empty one
    if not re.fullmatch(f"{_ITEM}(?:,{_ITEM})*+", value):
        return None
    folds = not name.endswith("_libraries")
    return [
        quoted.replace('""', '"') or (bare.encode().lower().decode() if folds else bare)
        for quoted, bare in re.findall(f"{_ITEM}(?:,|$)", value)
    ]
