"""What users call on `driver_connection`, where they expect a connection of asyncpg's."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

from . import _dbapi
from ._waiter import Waiter


class AsyncpgMethods:
    """The COPY methods are a `Transaction`'s: they are awaited, unless the pool is for threads."""

    waiter: Waiter

    def copy_from_table(self, *args: Any, **options: Any) -> Any:
        return self._copy("copy_from_table", args, options)

    def copy_from_query(self, *args: Any, **options: Any) -> Any:
        return self._copy("copy_from_query", args, options)

    def copy_to_table(self, *args: Any, **options: Any) -> Any:
        return self._copy("copy_to_table", args, options)

    def copy_records_to_table(self, *args: Any, **options: Any) -> Any:
        return self._copy("copy_records_to_table", args, options)

    def set_type_codec(self, *args: Any, **options: Any) -> NoReturn:
        raise _dbapi.NotSupportedError("register codecs by open_pool(setup=...)")

    set_builtin_type_codec = set_type_codec

    def run_async(self, function: Callable[[Self], Any]) -> Any:
        """For blocking code, such as a migration."""
        return self.waiter.run_async(function(self))

    def _copy(self, method: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        raise NotImplementedError
