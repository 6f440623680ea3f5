"""From an endpoint to a session, with the route that suits what is in between."""

from .attempt import Login
from .hosts import Search, log_in, log_in_briefly, visit
from .position import (
    Position,
    Progress,
    has_positions,
    read_progress,
    read_progress_and_hold,
    spreads_reads,
)
from .server_info import ServerInfo, encryption, end_stray_session, read_server_info
from .visits import Visit, keep_visiting, visit_address
