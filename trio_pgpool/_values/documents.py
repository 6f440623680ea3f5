"""Python values as JSON, by the user's library."""

import copy
import dataclasses
import json as standard_json
from collections.abc import Callable
from typing import Any
from uuid import UUID

from .._asyncpg import DecodedUUID
from .._config import Json


def dump_json(json: Json, value: object) -> Any:
    """The UUIDs that we read are of a subclass, which is far quicker to make. orjson refuses it."""
    try:
        return json.dumps(value)
    except TypeError:
        pass
    return json.dumps(_with_plain_uuids(value))


def jsonb_loader(json: Json) -> Callable[[str], Any]:
    """Half of the standard `loads` is a search for white space around the text. jsonb has none."""
    if json.loads is not standard_json.loads:
        return json.loads
    decode = standard_json.JSONDecoder().raw_decode
    return lambda text: decode(text)[0]


def _with_plain_uuids(value: Any) -> Any:
    if type(value) is DecodedUUID:
        return UUID(int=value.int)
    if isinstance(value, dict):
        return {_with_plain_uuids(key): _with_plain_uuids(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_plain_uuids, value))
    if type(value) is tuple:
        return tuple(map(_with_plain_uuids, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):  # which may be frozen
            object.__setattr__(value, field.name, _with_plain_uuids(getattr(value, field.name)))
    return value
