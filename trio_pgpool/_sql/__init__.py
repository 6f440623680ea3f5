"""What can be told from SQL's text, and quoting. No I/O."""

from .bodies import NO_EFFECT, Effect, as_name, body_effects, copied_columns, read_body
from .comments import before_comment, is_closed
from .lexer import (
    LONGEST_NAME,
    as_subquery,
    quote_name,
    quote_names,
    quote_table,
    quote_text,
    tokens,
)
from .redaction import LONGEST_TEXT, redact
from .references import find_references
from .session_settings import COMPUTED, CUSTOM_NAME, custom_names_in, settings_changed_by
from .template import Sql, Template, resolve
from .traits import (
    CONSTANT_SETTINGS,
    LONGEST_CACHED,
    SqlTraits,
    classify,
    count_schemas,
    last_part,
    shapes_plans,
    split_script,
)
