"""What users call on `driver_connection`, where they expect a connection of asyncpg's."""

from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, Self, TypeVar

from . import _dbapi
from ._bridge import wait

T = TypeVar("T")


class AsyncpgMethods:
    """The COPY methods take the arguments, and raise the errors, of a `Transaction`'s."""

    async def copy_from_table(self, *args: Any, **options: Any) -> str:
        return await self._copy("copy_from_table", args, options)

    async def copy_from_query(self, *args: Any, **options: Any) -> str:
        return await self._copy("copy_from_query", args, options)

    async def copy_to_table(self, *args: Any, **options: Any) -> str:
        return await self._copy("copy_to_table", args, options)

    async def copy_records_to_table(self, *args: Any, **options: Any) -> str:
        return await self._copy("copy_records_to_table", args, options)

    async def set_type_codec(self, *args: Any, **options: Any) -> NoReturn:
        raise _dbapi.NotSupportedError("register codecs by open_pool(setup=...)")

    set_builtin_type_codec = set_type_codec

    def run_async(self, function: Callable[[Self], Coroutine[Any, Any, T]]) -> T:
        """For blocking code, such as a migration."""
        return wait(function(self))

    async def _copy(self, method: str, args: tuple[Any, ...], options: dict[str, Any]) -> str:
        raise NotImplementedError
