"""Sockets: dialling, TLS, reading and writing, and cancel requests."""

from .cancel import was_cancelled
from .dial import Address, Tls, TlsRefused, dial, resolve
from .poller import Poller
from .stream import MessageStream
