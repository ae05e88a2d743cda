"""The vectorized encoding of Python keys agrees with the encoding of single keys."""

import dataclasses
import enum
import uuid
from collections import namedtuple
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from random import Random
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from zmr.shuffle import key_codec, key_column

Point = namedtuple("Point", "x y")
Color = enum.Enum("Color", "RED GREEN")
Level = enum.IntEnum("Level", "LOW HIGH")
Name = enum.StrEnum("Name", "A B")


@dataclasses.dataclass(frozen=True)
class Account:
    id: object
    region: object


SCALARS = {
    "none": lambda number: None,
    "int": lambda number: number,
    "large int": lambda number: number * 3**40,
    "float": lambda number: number / 4,
    "bool": lambda number: number > 0,
    "str": str,
    "escaped str": lambda number: f"{number}\0\ud800",
    "bytes": lambda number: str(number).encode(),
    "date": lambda number: date(1970, 1, 1) + timedelta(number),
    "datetime": lambda number: datetime(1970, 1, 1) + timedelta(number, number, number),
    "fold": lambda number: datetime(2024, 1, 1, fold=number % 2) + timedelta(),
    "fixed offset": lambda number: datetime.fromtimestamp(number, timezone(timedelta(hours=number % 5))),
    "zone": lambda number: datetime.fromtimestamp(1729990800 + number * 9, ZoneInfo("Europe/Berlin")),
    "utc": lambda number: datetime.fromtimestamp(number, UTC),
    "timedelta": timedelta,
    "decimal": lambda number: Decimal(number) / 100,
    "uuid": lambda number: uuid.UUID(int=number % 2**128),
    "enum": lambda number: Color(number % 2 + 1),
    "int enum": lambda number: Level(number % 2 + 1),
    "str enum": lambda number: list(Name)[number % 2],
    "complex": lambda number: complex(number, number % 2),
    "range": lambda number: range(number % 4),
    "frozenset": lambda number: frozenset({number % 4}),
}
STRUCTURES = {
    "scalar": lambda scalar, number: scalar,
    "tuple": lambda scalar, number: (scalar, number),
    "wide tuple": lambda scalar, number: (number,) * 70 + (scalar,),
    "variable length": lambda scalar, number: (scalar, (number, scalar), None)[: number % 4],
    "named tuple": lambda scalar, number: Point(scalar, number),
    "nested named tuple": lambda scalar, number: (Point(scalar, 1.0), number),
    "dataclass": lambda scalar, number: Account(scalar, np.int64(number)),
}


def check_keys(keys):
    keys = list(map(key_codec.validate_key, keys))
    column = key_column.from_typed(None, lambda: keys, preserves_keys=True)

    assert column.data.to_pylist() == list(map(key_codec.encode_key, keys))
    assert list(map(repr, column.to_python())) == list(map(repr, keys))


@pytest.mark.parametrize("make_key", STRUCTURES.values(), ids=STRUCTURES)
def test_keys_of_each_type_are_encoded_and_restored_exactly(make_key):
    for make_scalar in SCALARS.values():
        check_keys([make_key(make_scalar(number), number) for number in range(-20, 20)])


def test_keys_of_mixed_types_are_encoded_and_restored_exactly():
    random = Random(0)
    scalars, structures = list(SCALARS.values()), list(STRUCTURES.values())
    numbers = [random.randrange(-400, 400) for _ in range(3000)]

    check_keys([random.choice(structures)(random.choice(scalars)(number), number) for number in numbers])


@pytest.mark.parametrize("scalar_name", ["none", "date", "datetime", "utc", "uuid", "enum"])
@pytest.mark.parametrize("make_key", [STRUCTURES[name] for name in ("tuple", "wide tuple", "named tuple", "dataclass")])
def test_common_keys_are_not_encoded_individually(scalar_name, make_key, monkeypatch):
    keys = [make_key(SCALARS[scalar_name](number), number) for number in range(500)]
    encoded_fields, encode_field = [], key_codec.encode_field
    monkeypatch.setattr(key_codec, "encode_field", lambda key: encoded_fields.append(key) or encode_field(key))

    key_column.from_python(keys)

    assert len(encoded_fields) < 20
