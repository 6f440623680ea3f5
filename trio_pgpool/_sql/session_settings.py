"""Which settings a routine's body, or a call of `set_config`, changes for its session. No I/O."""

import re

from .lexer import tokens

COMPUTED = ""  # stands for a name that the text does not show

CUSTOM_NAME = re.compile(r"(?<![\w$])[^\W\d][\w$]*+(?>\.[^\W\d][\w$]*+)++")
# The start of a custom name that SQL completes, as in `'app.' || key` or `format('app.%I', key)`.
_CUSTOM_PREFIX = re.compile(r"(?<![\w$.])[^\W\d][\w$]*+(?>\.[\w$]++)*+\.(?=['%])")
_SET_CONFIG = re.compile(r'\bset_config"?\s*(?=\()')
_LITERAL_NAME = re.compile(r"\(\s*e?'+([\w.$]+)'+\s*(?:::\s*\w+\s*)?,")
# Where a command can start in a routine. Dynamic SQL is in strings.
_SET = re.compile(
    r"""(?:^|[;'$]|\(\s*"|(?m:^)(?>[^\n]*?--)[^\n]*+|\*/|\b(?:begin|then|else|loop))
    \s*(?:re)?set\s++
    (?!(?:local|transaction|constraints)\b)(?>session\s+)?+
    ("?\w[\w$"]*(?>\s*\.\s*[\w$"]+)*+(?!\.))?""",
    re.VERBOSE,
)
# A column or a variable, in a call's first argument: a word that is no function, type or keyword.
_VARIABLE = re.compile(r"(?<![\w$:])(?<!as )(?!as\b)[^\W\d]\w*+(?!\s*[(.']|\s*=>)")
_FIRST_ARGUMENT = re.compile(r"\((?>[^(),]++|\((?>[^()]++|\([^()]*+\))*+\))*+")
_STRING = re.compile(r"'[^']*+'")
_UPDATES_SETTINGS = re.compile(r"\bupdate\s+(?:pg_catalog\s*\.\s*)?pg_settings\b")
_LONGEST_CALL = 4096


def custom_names_in(text: str) -> set[str]:
    """All that could name a custom setting, and the prefixes of such names, with their dots."""
    text = text.replace('"', "")
    return {*CUSTOM_NAME.findall(text), *_CUSTOM_PREFIX.findall(text)}


def set_config_name(text: str, parenthesis: int) -> str | None:
    """The setting that the call with this opening parenthesis changes. None if it is local."""
    call, depth = text[parenthesis : parenthesis + _LONGEST_CALL].lower(), 0
    for kind, start, _ in tokens(call):
        if kind == "mark":
            depth += (call[start] == "(") - (call[start] == ")")
            if not depth:
                if re.search(r"(?:,|=>|:=)\s*true\s*$", call[:start]):
                    return None
                break
    name = _LITERAL_NAME.match(call)
    return name[1] if name else COMPUTED


def takes_name_from_variable(text: str, parenthesis: int) -> bool:
    """Is the name in the `set_config` with this opening parenthesis a column or a variable?"""
    call = _STRING.sub("''", text[parenthesis : parenthesis + _LONGEST_CALL].lower())
    name = _FIRST_ARGUMENT.match(call)
    return name is not None and _VARIABLE.search(name[0]) is not None


def sets_by_variable(body: str) -> bool:
    """Does a body in lower case change such a setting beyond its transaction?"""
    return any(
        set_config_name(body, call.end()) == COMPUTED and takes_name_from_variable(body, call.end())
        for call in _SET_CONFIG.finditer(body)
    )


def settings_changed_by(body: str) -> set[str]:
    """The names that a body in lower case may SET or RESET beyond its transaction."""
    by_function = (set_config_name(body, call.end()) for call in _SET_CONFIG.finditer(body))
    by_command = (re.sub(r'[\s"]', "", name) for name in _SET.findall(body))
    by_view = {COMPUTED} if _UPDATES_SETTINGS.search(body) else set()
    return {name for name in by_function if name is not None} | set(by_command) | by_view
