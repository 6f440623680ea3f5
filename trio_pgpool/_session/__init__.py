"""A server session that is logged in: how it runs statements, and how it ends a transaction."""

from .admission import admit, standard_strings, traits_of
from .autocommit import autocommit
from .catalog import confirm_routines, join_database, look_at_catalog, mislabelled_functions
from .describe import describe_afresh
from .ending import clean_up, commit, recover
from .execution import Execution, FirstRow, Outcome, WithoutRows
from .leftovers import TO_DEFAULTS
from .local_settings import override_settings, restore_settings
from .portal import Portal
from .read_only import refused_as_read_only, says_read_only
from .repetition import Repetition, TakeArguments
from .script import PARSED_AND_BOUND, run_script, savepoint, send_alone
from .session import Session
from .state import Event
from .transaction_id import (
    TransactionId,
    UnansweredCommit,
    finish_writing,
    flight_of_writes,
    question_alone,
    take_id,
)
