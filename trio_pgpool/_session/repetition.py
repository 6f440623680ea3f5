"""One statement with many lists of arguments, for `executemany` and `fetchmany`.

Each flight starts with one execution that is bound as any other, with whatever checks the
statement needs. Those behind it need none. So they are encoded a column at a time, and are a single
step of the flight, with a single result.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from .._prepared import PreparedStatement
from .._protocol import UNKNOWN_REPLY, Data, RepeatedStep, messages
from .describe import describe_afresh
from .execution import MOST_BYTES, ONLY_BIND, Bound, Execution, Outcome, Request
from .session import Session

# Gives at most so many more lists of arguments, and none only at the end.
TakeArguments: TypeAlias = Callable[[int], Sequence[Any]]

_FEWEST_AT_ONCE = 6
_FRAMING_BYTES = 50  # about so many, for each Bind and its Execute


class _Run(list[tuple[Any, ...]]):
    """The arguments of a `RepeatedStep`."""

    encoded: list[bytes]  # as from `encode_many`


class _AllRows(list[Outcome]):
    """The first outcome takes the others' rows, since there may be millions of them."""

    def append(self, outcome: Outcome) -> None:
        if self:
            self[0][0].extend(outcome[0])
        else:
            super().append(outcome)


class Repetition(Execution):
    repeats_statement = True

    def __init__(self, sql: str, start: Callable[[], TakeArguments], *, with_rows: bool) -> None:
        self.keeps_rows = with_rows
        self._sql, self._start = sql, start
        self._position = 0
        self._run_bytes = 0  # in the next flight

    async def rows(
        self, session: Session, record_class: type | None, *, can_restart: bool
    ) -> list[Any]:
        requests = self if can_restart else iter(self)
        if outcomes := await self.run(session, requests, record_class, _AllRows()):
            return outcomes[0][0]
        await describe_afresh(session, self._sql, record_class)  # bad SQL is still an error
        return []

    def __iter__(self) -> Iterator[Request]:
        """`run` has bound each request by the time that it asks for the next."""
        take, count, self._position = self._start(), 1, 0
        while some := take(count):
            if len(some) >= _FEWEST_AT_ONCE and (size := self._bind_all(some)):
                self._position += len(some)
                self._run_bytes += size
                size //= len(some)
            else:
                for args in some:
                    yield self._sql, args
                    self._position += 1
                size = len(self._bound[-1][2])
            count = max(1, min(self._bound[-1][0].codec.most_rows_at_once, MOST_BYTES // size))
            if self._run_bytes >= MOST_BYTES:  # `run` sends the flight when it gets a request
                self._most_steps, count = 0, 1

    def _bind_all(self, rows: Sequence[Any]) -> int:
        """Gives about how many bytes they add to the flight, or 0 if they must go one by one."""
        session, statement = self._session, self._bound[-1][0]
        current, codec = session.current, statement.codec
        if session.statements.tenant_may_have_changed or not statement.is_plain:
            return 0
        if current.is_wary or current.leftovers is not None:
            return 0
        if (encoded := codec.encode_many(rows)) is None:
            return 0
        done = 0
        # A converted value may call for a check, and a guard's RELEASE for another Parse.
        while done < len(rows) and not (done and self._steps[-1] is ONLY_BIND):
            self._bind(statement, rows[done], codec.head + encoded[done] + codec.result_formats)
            done += 1
        if run := _Run(rows[done:]):
            run.encoded = encoded[done:]
            self._bound.append((statement, run, b""))
            self._requests.append(_binds(statement, run.encoded))
            self._steps.append(RepeatedStep(UNKNOWN_REPLY, len(run) - 1))
        return sum(map(len, encoded)) + _FRAMING_BYTES * len(rows)

    async def _flush(self) -> int:
        self._most_steps, self._run_bytes = Execution._most_steps, 0
        return await super()._flush()

    def _executions(self, bound: Bound) -> list[tuple[Sequence[Any], Data]]:
        statement, run, _ = bound
        if not isinstance(run, _Run):
            return super()._executions(bound)
        head, tail = statement.codec.head, statement.codec.result_formats
        return [(args, head + values + tail) for args, values in zip(run, run.encoded, strict=True)]

    def _explain(self, error: Exception) -> None:
        error.add_note(f"at item {self._position} of the arguments, counting from 0")


def _binds(statement: PreparedStatement, encoded: list[bytes]) -> bytes:
    """A Bind and an Execute for each."""
    before, after = statement.name_in_bind + statement.codec.head, statement.codec.result_formats
    end, lengths = after + messages.EXECUTE, list(map(len, encoded))
    # What comes between the values of one and those of the next, by the length of the latter.
    joints = {
        length: end + b"B" + messages.int32(4 + len(before) + length + len(after)) + before
        for length in set(lengths)
    }
    parts = [end] * (2 * len(encoded) + 1)
    parts[:-1:2], parts[1::2] = map(joints.__getitem__, lengths), encoded
    parts[0] = parts[0].removeprefix(end)
    return b"".join(parts)
