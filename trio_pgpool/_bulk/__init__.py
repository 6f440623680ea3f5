"""Many rows at once: COPY in both directions, and upserts."""

from .copy import copy_bytes, copy_in, copy_out, copyable_query, format_options
from .copy_rows import Destination, Take
from .upsert import Upsert
from .upsert_target import KeyColumn
