"""The pool's transaction options, which travel among SQLAlchemy's execution options.

An engine, a session and a connection may each give some. The later ones win, and `settings` are
merged by name.
"""

from collections.abc import Mapping
from typing import Any

from trio_pgpool import Transaction, TransactionOptions

from .._config import BeginOptions, check_settings

# As an execution option, `timeout` is the user's own: the pool takes only None for it.
NAMES = frozenset(TransactionOptions.__annotations__) - {"timeout"}
_NO_OPTIONS = BeginOptions({})


def options_in(execution_options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in execution_options.items() if name in NAMES}


def checked(options: Mapping[str, Any], within: Transaction | None = None) -> dict[str, Any]:
    """A copy that the caller's later changes do not reach, less the options that are None."""
    if within is not None:
        # Outside Trio, the user holds a handle whose `_target` is the transaction.
        if not isinstance(getattr(within, "_target", within), Transaction):
            raise TypeError(f"within must be an open Transaction, not {type(within).__name__}")
        if refused := [name for name in options if name not in ("settings", "role")]:
            raise TypeError(f"{', '.join(refused)}: with within=, give it to that transaction")
    if not options:
        return {}
    settings = _NO_OPTIONS.with_options(options).settings.copy()
    # A role among the settings must win over an earlier `role=`, so it becomes one.
    given = {**options, "role": settings.pop("role", None), "settings": settings or None}
    return {name: value for name, value in given.items() if value is not None}


def merged(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Both have been `checked`."""
    options = {**earlier, **later}
    if "settings" in earlier and "settings" in later:
        options["settings"] = earlier["settings"] | later["settings"]
    return options


def settings_named_by(options: Mapping[str, Any]) -> list[str]:
    """`role` is one of them."""
    return list(check_settings(options.get("settings"), options.get("role")))
