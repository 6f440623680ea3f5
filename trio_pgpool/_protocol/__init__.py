"""PostgreSQL's messages, and the flights and replies that they make up. No I/O."""

from . import commands, messages
from .commands import NO_COMMANDS, UNKNOWN_REPLY, Commands
from .flight import (
    Flight,
    Listener,
    OwnStep,
    RawResult,
    RepeatedStep,
    ReplyReader,
    Step,
    Unexpected,
)
from .messages import Column, Description
from .notices import BatchNotices, Notice, Notices
from .pieces import PIECE_SIZE, Data, Pieces
