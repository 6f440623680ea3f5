"""From an endpoint to a session, with the route that suits what is in between."""

from .attempt import Login
from .hosts import Search, log_in, visit
from .server_info import ServerInfo, encryption, end_stray_session, read_server_info
