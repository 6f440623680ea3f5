"""The options with which one transaction begins: its settings, role and isolation."""

from __future__ import annotations

import copy
import enum
import functools
from collections.abc import Hashable, Mapping
from types import MappingProxyType
from typing import Any, Literal, TypeAlias, TypedDict
from uuid import UUID

from .dsn import is_text
from .fence import HeldLock, check_fence
from .search_path import SchemaList, refuse_folded_names
from .virtual_session import VirtualSession

Settings: TypeAlias = Mapping[str, str | int | bool | UUID | list[str] | tuple[str, ...]]
Isolation: TypeAlias = Literal[
    "read_uncommitted", "read_committed", "repeatable_read", "serializable"
]

_ISOLATIONS = ("read_uncommitted", "read_committed", "repeatable_read", "serializable")
_USE_OPTIONS = "use the isolation, read_only and deferrable options"
_REFUSED = {
    "transaction_isolation": _USE_OPTIONS,
    "transaction_read_only": _USE_OPTIONS,
    "transaction_deferrable": _USE_OPTIONS,
    "client_encoding": "the pool always speaks UTF-8",
    "standard_conforming_strings": "set it for the role or the database instead",
}


class TransactionOptions(TypedDict, total=False):
    """The keyword arguments of :meth:`Pool.transaction`, for annotating your own wrappers."""

    settings: Settings | None
    role: str | None
    isolation: Isolation | None
    read_only: bool
    deferrable: bool
    replica: bool
    after: str | None
    fence: HeldLock | None
    queue_key: Hashable
    timeout: None


_OPTIONS = TransactionOptions.__optional_keys__
_NONE: Mapping[str, Any] = MappingProxyType({})


class BeginOptions:
    """Checked options of one transaction, on top of the pool's settings."""

    __slots__ = (
        *("after", "begin", "fence", "inherited", "queue_key"),
        *("read_only", "replica", "settings", "virtual"),
    )

    def __init__(
        self,
        pool_settings: dict[str, str],
        virtual: VirtualSession | None = None,
        /,
        *,
        settings: Settings | None = None,
        role: str | None = None,
        isolation: Isolation | None = None,
        read_only: bool = False,
        deferrable: bool = False,
        replica: bool = False,
        after: str | None = None,
        fence: HeldLock | None = None,
        queue_key: Hashable = None,
        timeout: None = None,
    ) -> None:
        if timeout is not None:
            check_no_timeout(timeout)
        if queue_key is not None:
            _check_key(queue_key)
        self.settings = pool_settings
        if settings is not None or role is not None:
            self.settings = check_settings(settings, role, pool_settings)
            if queue_key is None and (settings or role):
                queue_key = frozenset(self.settings.items())
        self.queue_key = queue_key
        self.inherited = _NONE  # the options of a handle, which a call's own replace
        self.virtual = virtual
        if after is not None and not isinstance(after, str):
            raise TypeError(f"after must be a str from pool.position(), not {type(after).__name__}")
        self.after = after
        self.fence = None if fence is None else check_fence(fence, replica=replica)
        self.replica = replica
        self.read_only = read_only or replica
        self.begin = "BEGIN"
        if isolation is not None or not (read_only is deferrable is replica is False):
            self.begin = _begin(isolation, read_only, deferrable, replica)

    def with_options(self, options: Mapping[str, Any]) -> BeginOptions:
        """For a call that takes `**options`, on top of those of its pool or handle."""
        if not options:
            return self
        if not _OPTIONS.issuperset(options):
            unknown = min(options.keys() - _OPTIONS)
            raise TypeError(f"this call got an unexpected keyword argument {unknown!r}")
        if self.inherited:
            options = self.merged(options)
        begin = BeginOptions(self.settings, self.virtual, **options)
        if begin.queue_key is None:
            begin.queue_key = self.queue_key  # that of a handle's settings
        return begin

    def for_handle(self, options: Mapping[str, Any]) -> BeginOptions:
        """Like `with_options`, for what further calls of that will start from."""
        if not options:
            return self
        defaults = self.with_options(options)
        inherited = self.merged(options)
        # These two are merged into `settings`.
        defaults.inherited = {n: v for n, v in inherited.items() if n not in ("settings", "role")}
        return defaults

    def merged(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """A handle's options and a call's. None counts as not given, so it drops no option."""
        inherited = self.inherited
        given = {n: v for n, v in options.items() if v is not None or n not in inherited}
        return {**inherited, **given}

    def for_session(self, virtual: VirtualSession) -> BeginOptions:
        options = BeginOptions(self.settings, virtual, **self.inherited)
        options.inherited, options.queue_key = self.inherited, self.queue_key
        return options

    def over(self, settings: dict[str, str]) -> BeginOptions:
        """A copy with these checked settings under its own."""
        options = copy.copy(self)
        options.settings = _role_last(settings | self.settings)
        return options

    def under(self, lasting: dict[str, str]) -> BeginOptions:
        """A copy with the settings that a virtual session's SET commands left, over its own."""
        options = copy.copy(self)
        options.settings = _role_last(self.settings | lasting)
        # Settings are applied after BEGIN, which is too late for these three.
        if (level := lasting.get("default_transaction_isolation")) and "LEVEL" not in self.begin:
            options.begin += f" ISOLATION LEVEL {level.upper()}"
        if (read_only := lasting.get("default_transaction_read_only")) and not self.read_only:
            options.read_only = read_only == "on"
            options.begin += " READ ONLY" if options.read_only else " READ WRITE"
        if lasting.get("default_transaction_deferrable") == "on":
            options.begin += " DEFERRABLE"
        return options


def _role_last(settings: dict[str, str]) -> dict[str, str]:
    """The role may lack the right to change the others, and a new session user drops the role."""
    for name in ("session_authorization", "role"):
        if name in settings:
            settings[name] = settings.pop(name)
    return settings


def _begin(isolation: str | None, read_only: bool, deferrable: bool, replica: bool) -> str:
    check_flag("read_only", read_only)
    check_flag("deferrable", deferrable)
    check_flag("replica", replica)
    begin = "BEGIN"
    if isolation is not None:
        if isolation not in _ISOLATIONS:
            raise ValueError(f"isolation must be one of {_ISOLATIONS}, not {isolation!r}")
        begin += " ISOLATION LEVEL " + isolation.replace("_", " ").upper()
    if read_only or replica:
        begin += " READ ONLY"
    return begin + " DEFERRABLE" if deferrable else begin


def _check_key(queue_key: object) -> None:
    try:
        hash(queue_key)
    except TypeError as error:
        raise TypeError(f"queue_key must be hashable, as a str or an int is: {error}") from None


def check_no_timeout(timeout: object) -> None:
    """Code that was written or generated for asyncpg passes `timeout=None`, which is harmless."""
    if timeout is not None:
        raise TypeError(
            "timeout= takes only None; to limit the time, put the call in a cancel scope, "
            "as in `with trio.fail_after(seconds):`"
        )


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")


def check_settings(
    settings: Settings | None, role: str | None = None, under: dict[str, str] | None = None
) -> dict[str, str]:
    """Settings as text by lower-case name, in the order in which to apply them."""
    checked = under.copy() if under else {}
    if settings is not None:
        if type(settings) is not dict and not isinstance(settings, Mapping):
            raise TypeError(f"settings must be a mapping, not {type(settings).__name__}")
        for name, value in settings.items():
            name = _checked_name(name)
            if name == "search_path":
                value = _as_search_path(value)
            # The usual value passes without a call, which shows in a small transaction's time.
            elif type(value) is not str or not value.isascii() or "\0" in value:
                value = _as_text(name, value)
            checked[name] = value
    if role is not None:
        if not isinstance(role, str):
            raise TypeError(f"role must be a str, not {type(role).__name__}")
        checked["role"] = _as_text("role", role)
    if "role" in checked:
        # Last, since the role may lack the right to change the others.
        checked["role"] = role = checked.pop("role")
        if role in ("none", ""):
            raise ValueError(
                f"role={role!r} would run with the login user's own rights; name a role"
            )
    return checked


@functools.lru_cache(maxsize=256)
def _checked_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"the names in settings must be str, not {type(name).__name__}")
    if not name or not name.isprintable():
        raise ValueError(f"settings: {name!r} is not the name of a setting")
    name = name.encode().lower().decode()  # PostgreSQL folds ASCII letters only
    if name.startswith("default_transaction_"):
        raise ValueError(f"settings: {name} would not apply to this transaction; {_USE_OPTIONS}")
    if name in _REFUSED:
        raise ValueError(f"settings: {name} cannot be set here; {_REFUSED[name]}")
    return name


def _as_search_path(value: object) -> str:
    if isinstance(value, list | tuple):
        return SchemaList.of(value)
    text = _as_text("search_path", value)
    refuse_folded_names(text)
    return text


def _as_text(name: str, value: object) -> str:
    if isinstance(value, str):
        # No message shows the value: it may be a secret.
        if not is_text(value):
            raise ValueError(f"the value of {name} holds a NUL or a lone surrogate")
        return value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        return str(value.value if isinstance(value, enum.Enum) else value)
    if isinstance(value, UUID):
        return str(value)
    raise TypeError(
        f"settings: {name} must be a str, int, bool or UUID, not {type(value).__name__}"
    )
