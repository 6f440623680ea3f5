"""PostgreSQL's messages, and the replies that they make up. No I/O."""

from . import messages
from .messages import Column
from .replies import PendingReply, ReplyReader, Unexpected, walked_reply
