"""Each private name of asyncpg and trio-asyncio still does what the pool takes it to do."""

import pickle
import uuid

import asyncpg
import pytest

from trio_pgpool import _asyncpg
from trio_pgpool._config import parse_dsn
from trio_pgpool._protocol import Column, messages
from trio_pgpool._steps import run_steps

INT4, TEXT, RECORD, UNKNOWN_TYPE = 23, 25, 2249, 99999
SEVEN = b"\0\0\0\4\0\0\0\7"  # as an int4, with its length


def row(*fields):
    return messages.message(b"D", len(fields).to_bytes(2) + b"".join(fields))


@pytest.fixture
async def protocol():
    async def authenticate(protocol):
        assert b"user\0someone\0" in protocol.answer(b"")
        assert protocol.answer(messages.message(b"R", b"\0\0\0\3")).endswith(b"secret\0")
        protocol.answer(messages.message(b"R", bytes(4)))
        protocol.logged_in("15.1")

    target = parse_dsn("postgresql://someone@localhost/db")  # no socket is opened
    return await _asyncpg.connect(target, target.hosts[0], "secret", authenticate)


def test_the_tables_of_built_in_types():
    assert (_asyncpg.BUILT_IN_NAMES[INT4], _asyncpg.BUILT_IN_OIDS["text"]) == ("int4", TEXT)
    assert _asyncpg.DecodedUUID(bytes(16)) == uuid.UUID(int=0)


async def test_a_made_record_is_like_a_decoded_one(protocol):
    statement = protocol.statement([], [Column("a", INT4), Column("b", TEXT)])
    (decoded,) = await run_steps(protocol.decode(statement, [row(SEVEN, b"\xff" * 4)]))
    made = _asyncpg.make_record({"a": 0, "b": 1}, (7, None))
    for show in (type, repr, dict, tuple, hash, lambda record: record["a"]):
        assert show(made) == show(decoded)
    for record in (made, decoded):
        with pytest.raises((TypeError, pickle.PicklingError)):
            pickle.dumps(record)


async def test_arguments_and_rows_are_encoded(protocol):
    statement = protocol.statement([INT4], [Column("a", INT4)])
    binary = b"\0\1\0\1"
    assert protocol.encode(statement, [7]) == binary + b"\0\1" + SEVEN + binary
    assert protocol.encode_copy(statement, [[7], [7]]) == (b"\0\1" + SEVEN) * 2
    with pytest.raises(asyncpg.DataError, match=r"\$1"):
        protocol.encode(statement, ["seven"])


async def test_copy_s_data_is_unframed_and_executions_share_a_result(protocol):
    frames = [messages.message(b"d", data) for data in (b"one", b"", b"two")]
    assert protocol.unframe_copy(frames) == b"onetwo"
    statement = protocol.statement([], [Column("a", INT4)])
    execution = messages.BIND_COMPLETE + row(SEVEN) + messages.command_complete("SELECT 1")
    assert await run_steps(protocol.decode(statement, [execution * 2])) == [(7,), (7,)]


async def test_a_record_class_is_checked(protocol):
    with pytest.raises(asyncpg.InterfaceError, match="record_class"):
        protocol.statement([], [], dict)


async def test_a_type_that_is_missing_inside_a_record_is_named(protocol):
    statement = protocol.statement([], [Column("a", RECORD)])
    record = (1).to_bytes(4) + UNKNOWN_TYPE.to_bytes(4) + SEVEN
    with pytest.raises(_asyncpg.UnknownType, match=str(UNKNOWN_TYPE)):
        await run_steps(protocol.decode(statement, [row(len(record).to_bytes(4) + record)]))


async def test_codecs_can_be_set_derived_and_removed(protocol):
    types, domain = protocol.types, UNKNOWN_TYPE + 1
    assert (types.has_binary_codec(INT4), types.has_codec(UNKNOWN_TYPE)) == (True, False)
    types.set_scalar(UNKNOWN_TYPE, "mine", bytes, bytes.hex, "binary")
    found = {"oid": domain, "ns": "", "name": "d", "kind": b"d", "basetype": UNKNOWN_TYPE}
    types.derive([found | {"elemtype": 0, "range_subtype": 0, "attrtypoids": []}])
    statement = protocol.statement([], [Column("a", domain)])
    assert await run_steps(protocol.decode(statement, [row(SEVEN)])) == [("00000007",)]
    types.forget_derived()
    types.remove(UNKNOWN_TYPE)
    assert not (types.has_codec(domain) or types.has_codec(UNKNOWN_TYPE))
    types.set_alias(UNKNOWN_TYPE, "mine", "", "int4", None)
    assert types.has_binary_codec(UNKNOWN_TYPE)


async def test_rows_that_were_decoded_in_part_can_be_dropped(protocol):
    class Value:
        def __del__(self):
            dropped.append(True)

    dropped = []
    protocol.types.set_scalar(UNKNOWN_TYPE, "mine", bytes, lambda _: Value(), "binary")
    statement = protocol.statement([], [Column("a", UNKNOWN_TYPE)])
    steps = protocol.decode(statement, [row(SEVEN) * 10_000] * 2)
    next(steps)
    protocol.free_input()
    assert len(dropped) == 10_000
