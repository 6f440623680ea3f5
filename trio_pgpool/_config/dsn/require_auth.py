"""libpq's `require_auth`: the methods by which a server may ask us to authenticate."""

from .parameters import Parameters

_METHODS = ("password", "md5", "gss", "sspi", "scram-sha-256", "oauth", "none")


def allowed_auth_methods(parameters: Parameters) -> frozenset[str]:
    """The methods that are listed, or all but those that are negated. Unset, it allows all."""
    items = parameters.items("require_auth")
    named = frozenset(item.removeprefix("!") for item in items)
    negated = [item for item in items if item.startswith("!")]
    if not named.issubset(_METHODS):
        raise parameters.error(
            "require_auth", f"must list some of {', '.join(_METHODS)}, separated by commas"
        )
    if negated and negated != items:
        raise parameters.error("require_auth", "must negate all of its methods with !, or none")
    if len(named) < len(items):
        raise parameters.error("require_auth", "names a method twice")
    return frozenset(_METHODS) - named if negated or not items else named
