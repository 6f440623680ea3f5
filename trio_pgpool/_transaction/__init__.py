"""What users hold: a transaction, with its savepoints, cursors, batches and COPY."""

from .._config import VirtualSession
from . import calls
from .batch import Result, Statement, check_statements
from .copy import column_names, destination
from .copy_io import CopyInOptions, CopyOutOptions, Output, Records, Source
from .cursor import Cursor
from .into import check_into, convert
from .refused_write import ServerReadOnly
from .rows import detached, freeze_row, freeze_rows
from .state import TransactionState
from .transaction import Transaction
