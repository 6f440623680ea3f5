"""The password file: lines of host:port:database:user:password, where the first match wins."""

import functools
import logging
import re
import stat
from collections.abc import Collection
from pathlib import Path

_logger = logging.getLogger("trio_pgpool")
_LINE = re.compile(r"((?>\\.|[^\\:])*+):" * 4 + r"((?>\\.?|[^\\:])*+)")


def find_password(
    path: Path, hosts: Collection[str], port: int, database: str, user: str
) -> str | None:
    """The password for a server that goes by any of ``hosts``, if the file has one."""
    wanted = hosts, [str(port)], [database], [user]
    for line in _read(path).split("\n"):
        if line.startswith("#") or not (match := _LINE.match(line)):
            continue
        *fields, password = match.groups()
        pairs = zip(fields, wanted, strict=True)
        if all(field == "*" or _unescape(field) in values for field, values in pairs):
            return _unescape(password) or None
    return None


def _unescape(field: str) -> str:
    return re.sub(r"\\(.)", r"\1", field)


def _read(path: Path) -> str:
    try:
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):
            _warn_once(path, "it is not a plain file")
        elif mode & 0o077:
            _warn_once(path, "its group or others have access; run chmod 600 on it")
        else:
            return path.read_text(encoding="utf-8-sig", errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        _warn_once(path, error.strerror)
    return ""


@functools.lru_cache(maxsize=64)
def _warn_once(path: Path, reason: str | None) -> None:
    """Cached, because every attempt to log in reads the file."""
    _logger.warning("ignoring the password file %s: %s", path, reason)
