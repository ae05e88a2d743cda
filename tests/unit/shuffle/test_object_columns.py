"""Objects of one class are stored as a typed column, and are restored exactly."""

import dataclasses
import enum
from collections import Counter, defaultdict, namedtuple
from datetime import UTC, date, datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from tests.support.stage_harness import run_stage
from zmr import Job
from zmr.shuffle import value_column
from zmr.shuffle.pair_encoder import iter_value_columns

Point = namedtuple("Point", "x y")
Color = enum.Enum("Color", "RED GREEN")
Access = enum.Flag("Access", "READ WRITE")


@dataclasses.dataclass
class Account:
    id: object
    region: object = "north"


@dataclasses.dataclass(frozen=True)
class FrozenAccount:
    id: object


@dataclasses.dataclass
class Restored:
    id: object

    def __setstate__(self, state):
        self.id = state["id"]


def make_local_class():
    @dataclasses.dataclass
    class Visit:
        number: int

    return Visit


COLUMNAR_VALUES = {
    "date": lambda number: date.fromordinal(number + 1),
    "datetime": lambda number: datetime(2024, 1, 1, 0, 0, 0, number, UTC if number % 2 else None),
    "decimal": lambda number: Decimal(["1.50", "-0", "NaN", "1E+30"][number % 4]),
    "float32": lambda number: np.float32(number / 3),
    "uint64": lambda number: np.uint64(2**64 - 1 - number),
    "numpy bool": np.bool_,
    "array": lambda number: np.arange(number * 2, dtype=np.int16).reshape(2, number),
    "counter": lambda number: Counter(str(number)),
    "defaultdict": lambda number: defaultdict([int, None, list][number % 3], {str(number): 1}),
    "enum": lambda number: Color(number % 2 + 1),
    "named tuple": lambda number: Point(number, None if number < 50 else "a"),
    "dict": lambda number: {"id": number, "day": date(2024, 1, 1), "name": None if number < 50 else "a"},
    "dataclass": Account,
    "frozen dataclass": FrozenAccount,
    "local class": make_local_class(),
    "tuple": lambda number: (np.float64(number), Decimal(number)),
}
PICKLED_VALUES = {
    "fold": lambda number: datetime(2024, 1, 1, fold=1),
    "zone": lambda number: datetime(2024, 1, 1, tzinfo=ZoneInfo("Europe/Berlin")),
    "object array": lambda number: np.array([None, number]),
    "strided array": lambda number: np.arange(number + 4)[::2],
    "flags": lambda number: Access(number % 4),
    "field order": lambda number: {"a": 1, "b": 2} if number % 2 else {"b": 2, "a": 1},
    "mutable field": lambda number: Account([number]),
    "custom state": Restored,
}


def round_trip(*value_lists):
    column = value_column.concat_values([item for values in value_lists for item in iter_value_columns(iter(values))])
    return column, value_column.to_python(column)


@pytest.mark.parametrize("name", COLUMNAR_VALUES | PICKLED_VALUES)
def test_values_are_restored_alone_and_beside_other_types(name):
    values = list(map((COLUMNAR_VALUES | PICKLED_VALUES)[name], range(100)))

    column, restored = round_trip(values[:50], values[50:])

    assert ("zmr.pickle" in str(column.type)) == (name in PICKLED_VALUES)
    assert (repr(restored), type(restored[0])) == (repr(values), type(values[0]))
    for others in ([None], ["text"], [Account(1, 2.5)]):
        assert repr(round_trip(values, others)[1]) == repr(values + others)
        assert repr(round_trip(values + others)[1]) == repr(values + others)


def test_reused_instance_has_the_state_that_it_had_at_each_yield():
    def emit_accounts(record):
        account = Account(0)
        for account.id in range(3):
            yield "key", account

    assert run_stage(Job(map=emit_accounts), [0]).records == [("key", Account(number)) for number in range(3)]


def test_each_defaultdict_keeps_its_lambda():
    def make_mapping(number):
        return defaultdict(lambda: 1) if number % 2 else defaultdict(lambda: 2, a=0)

    column, restored = round_trip(list(map(make_mapping, range(4))))

    assert "zmr.pickle" not in str(column.type)
    assert [(len(mapping), mapping["missing"]) for mapping in restored] == [(1, 2), (0, 1)] * 2


def test_sum_of_numpy_scalars_keeps_their_type():
    records = run_stage(Job(combine=sum), [(number % 2, np.int32(number)) for number in range(100)]).records

    assert repr(records) == repr([(0, np.int32(2450)), (1, np.int32(2500))])
