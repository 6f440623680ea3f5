"""What can be told from the body of a function or a DO block, in whatever language. No I/O."""

import enum
import re

from .._steps import ITEMS_PER_STEP, Steps
from .lexer import LONGEST_NAME, tokens
from .session_settings import custom_names_in, sets_by_variable, settings_changed_by


class Effect(enum.IntFlag):
    """What running some SQL may do, besides reading and writing rows."""

    VOLATILE = enum.auto()  # anything at all, such as NOTIFY
    SHADOWS = enum.auto()  # a routine's kept plan may miss a new table on its own search_path
    RESHAPES = enum.auto()  # later SQL of the transaction may mean something else
    CHANGES_SCHEMA = enum.auto()  # so may that of other sessions
    OUTLASTS_RESET = enum.auto()  # it prepares statements, or seeds `random`
    LOCKS_SESSION = enum.auto()  # it takes an advisory lock that outlasts its transaction
    UNLOCKS_SESSION = enum.auto()
    SETS_SESSION = enum.auto()  # it changes a setting beyond its transaction
    SETS_BY_VARIABLE = enum.auto()  # and that setting's name may come from a table
    RESETS = enum.auto()  # or it may do so by RESET, in a body whose commands we do not follow
    CHANGES_SETTING = enum.auto()  # for however long, so that the tenant may now be another


NO_EFFECT = Effect(0)

_TEMPORARY = r"(?:or\s+replace\s+)?(?:(?:local|global)\s+)?temp"
_SCOPE = r"(?:local\s|session\s)?\s*+"
# Where a command can start. Dynamic SQL is in strings.
_START = r"""(?:^|[;'$]|\(\s*"|\b(?:begin|then|else|loop))\s*"""
_SIGNS = {
    Effect.RESHAPES: re.compile(
        r"\bset_config\s*\(\s*+(?!'+[^'.]*\.)|\b(?:create|alter|drop)\s"
        rf"|{_START}(?:re)?set\s++{_SCOPE}\w++(?!\s*\.|\s+\w+\s*\.)"
    ),
    Effect.CHANGES_SETTING: re.compile(rf'\bset_config"?\s*\(|{_START}(?:re)?set\s'),
    Effect.RESETS: re.compile(rf"{_START}reset\s"),
    Effect.CHANGES_SCHEMA: re.compile(rf"\b(?:create\s++(?!{_TEMPORARY})|alter\s|drop\s)"),
    Effect.OUTLASTS_RESET: re.compile(
        rf"\b(?:prepare\s|deallocate\s|setseed\b|set\s++{_SCOPE}seed\b|set_config\s*\(\s*'+seed')"
    ),
    Effect.LOCKS_SESSION: re.compile(r"\bpg_(?:try_)?advisory_lock"),
    Effect.UNLOCKS_SESSION: re.compile(r"\bpg_advisory_unlock"),
}
_NAME = r'("(?>[^"]|"")++"|\w++)'
_SPACE = r"(?>\s|/\*[^*]{0,100}+\*/|--.{0,100}+\n)*+"  # with any short comments
_COPIED_TYPE = re.compile(rf"{_NAME}{_SPACE}\.{_SPACE}{_NAME}{_SPACE}%{_SPACE}type$", re.IGNORECASE)
_PERCENT_TYPE = re.compile(rf"%{_SPACE}type\b", re.IGNORECASE)
_WORD = re.compile(r"\w+")
_UNICODE_ESCAPES = re.compile(r"(?:\\(?:\+(?:0[0-9a-f]|10))?[0-9a-f]{4})+", re.IGNORECASE)
_LONGEST_SEARCHED = 200_000  # a search cannot yield, and a false find is safe


def body_effects(body: str) -> Effect:
    if len(body) > _LONGEST_SEARCHED:
        return Effect(sum(_SIGNS)) | Effect.SETS_SESSION
    lowered = body.lower()
    found = Effect(sum(effect for effect, sign in _SIGNS.items() if sign.search(lowered)))
    return found | Effect.SETS_SESSION if settings_changed_by(lowered) else found


def variable_name_effect(body: str) -> Effect:
    """This needs the body as it was written, with the commas between arguments."""
    is_found = len(body) <= _LONGEST_SEARCHED and sets_by_variable(body.lower())
    return Effect.SETS_BY_VARIABLE if is_found else NO_EFFECT


def custom_settings(body: str) -> set[str]:
    """Those that it may set for the session, or their prefixes."""
    start = body[:_LONGEST_SEARCHED]
    return custom_names_in(start) if settings_changed_by(start.lower()) else set()


def copied_columns(body: str) -> set[tuple[str, str]]:
    """Each table and column whose type it copies with %TYPE, spelled as in the catalog."""
    found = set()
    for mark in _PERCENT_TYPE.finditer(body):
        nearby = body[max(0, mark.start() - 4 * LONGEST_NAME) : mark.end()]
        if names := _COPIED_TYPE.search(nearby):
            found.add((exact_name(names[1]), exact_name(names[2])))
    return found


def exact_name(token: str) -> str:
    """A word or a quoted name, as the server reads it."""
    if not token.startswith('"'):
        token = token.encode().lower().decode()  # PostgreSQL folds only ASCII letters
    name = token.strip('"').replace('""', '"')
    if "\\" in name:  # it may have been written as U&"..."
        name = _UNICODE_ESCAPES.sub(_unescaped, name)
    return name.encode()[:LONGEST_NAME].decode(errors="ignore")


def as_name(token: str) -> str:
    """A word or a quoted name, as loosely as it could match a name in the catalog."""
    return exact_name(token).lower()


def _unescaped(escapes: re.Match[str]) -> str:
    codes = [int(code, 16) for code in escapes[0].split("\\")[1:]]
    # A character may be written as the two halves that it has in UTF-16.
    halves = "".join(map(chr, codes)).encode("utf-16", "surrogatepass")
    return halves.decode("utf-16", "replace")


def read_body(body: str, is_sql: bool) -> Steps[tuple[set[str], Effect]]:
    """Everything in it that could name a function, a view or a table, and its own effects."""
    names, words, code = set(), list[str](), list[str]()
    for count, (kind, start, end) in enumerate(tokens(body) if is_sql else (), 1):
        word = body[start:end]
        if kind in ("word", "name"):
            names.add(as_name(word))
        if kind != "comment":
            # Unless the body runs a string, only the one that names a setting can matter.
            is_text = kind == "string" and "".join(words[-2:]).lower() != "set_config("
            words.append(word)
            code.append("0" if is_text else word)
        if not count % ITEMS_PER_STEP:
            yield
    if is_sql and "execute" not in names:
        effects = body_effects(" ".join(code))
    else:
        names.update(map(as_name, set(_WORD.findall(body))))
        effects = body_effects(" ".join(words) or body)
    return names, effects | variable_name_effect(body) if "set_config" in names else effects
