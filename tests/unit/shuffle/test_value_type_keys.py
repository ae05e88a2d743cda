"""Decimals, UUIDs, enums and other immutable values as keys."""

import dataclasses
import enum
import math
import sys
from datetime import datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from ipaddress import ip_address, ip_interface, ip_network
from itertools import product
from pathlib import Path, PurePosixPath, PureWindowsPath
from random import Random
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import numpy as np
import pytest

import zmr
from tests.support.stage_harness import run_stage
from zmr.serialization.nanoseconds import add_nanosecond
from zmr.shuffle.key_codec import InvalidOutputError, encode_key, validate_key


class Level(enum.Enum):
    LOW = 1
    HIGH = 2
    ALIAS = 1  # noqa: PIE796


class Shape(enum.Enum):
    LOW = 1
    POLYGON = [3, 4]  # noqa: RUF012


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass(frozen=True, order=True)
class Point:
    x: object
    y: object = 0
    note: str = dataclasses.field(default="", compare=False)


class Subpoint(Point):
    pass


@dataclasses.dataclass(frozen=True)
class Name:
    text: str

    def __eq__(self, other):
        return self.text.lower() == other.text.lower()

    def __hash__(self):
        return hash(self.text.lower())


@dataclasses.dataclass(unsafe_hash=True)
class MutablePoint:
    x: int


class Span(msgspec.Struct, frozen=True):
    start: int


MIDNIGHT = datetime(2024, 1, 1)
KEYS = [
    *(None, "a", "LOW", b"a", 0, 1, 1.5, 0.1, (), (1,), (1, 2), Decimal("1.0"), Decimal("-0"), Decimal("1.50")),
    *(Decimal("0.1"), Decimal("0.10"), Fraction(1, 10), Fraction(1, 3), 1 + 0j, 1j, complex(-0.0, 1)),
    *(UUID(int=1), UUID(int=1), UUID(int=256), *Level, Level.ALIAS, *Shape, Access.READ, Access(3), Access(0)),
    *(frozenset(), frozenset({1}), frozenset({1.0}), frozenset({8, 0}), frozenset([0, 8]), frozenset({np.int64(1)})),
    *(frozenset({frozenset(), "a", None}), Point(1), Point(1.0, note="a"), Point(1, 2), Subpoint(1), Span(1), Span(2)),
    *(Path("a/b"), PurePosixPath("a//b/"), PureWindowsPath("a/b"), PureWindowsPath("A\\B"), Path("/a/b"), Path("a-b")),
    *(ip_address("0.0.0.1"), ip_address("::1"), ip_address("::1%lo"), ip_network("0.0.0.1"), ip_interface("0.0.0.1")),
    *(range(0), range(2, 2), range(1), range(0, 1, 5), range(3), range(0, 3, 2), range(2), MIDNIGHT),
    *(add_nanosecond(value, extra) for value in (MIDNIGHT, time(), timedelta()) for extra in (1, 2)),
]
if sys.version_info >= (3, 15):
    KEYS += [frozendict(a=1, b=2), frozendict(b=2, a=1.0), frozenset({("a", 1), ("b", 2)})]  # noqa: F821


def test_keys_have_equal_encodings_exactly_if_they_are_equal():
    for left, right in product(KEYS, repeat=2):
        is_equal = left == right
        assert (encode_key(validate_key(left)) == encode_key(validate_key(right))) == is_equal, (left, right)
        assert (encode_key((left, None)) == encode_key((right, None))) == is_equal, (left, right)


def test_numbers_of_all_types_sort_as_in_python():
    random = Random(0)
    numbers = [math.inf, -math.inf, Decimal("inf"), Decimal("-inf")]
    bases = [0, 1, 0.1, 5e-324, 2**52, 2**53 - 1, 2**53, 2**53 + 1, 2**80 + 2**20, sys.float_info.max, 10**400]
    for base, sign in product(bases, (1, -1)):
        numbers += [sign * base, Decimal(sign * base)]
        for scale in (1, 2, 3, 10, 10**30, 10**400):
            numbers += [sign * Fraction(base) + Fraction(random.randint(-9, 9), scale) for _ in range(8)]
    for keys in (numbers, [(number, random.choice(["a", "b"])) for number in 2 * numbers]):
        assert sorted(keys, key=encode_key) == sorted(keys)
        assert len(set(map(encode_key, keys))) == len(set(keys))


@pytest.mark.parametrize(
    "keys",
    [
        [UUID(int=number) for number in (256, 2**127, 0, 255)],
        [Point(2), Point(1, 3), Point(1, Decimal("-0.1"))],
        [Path("a-b"), Path("a/b"), Path("a"), Path("/z")],
        [ip_address("10.0.0.1"), ip_address("9.0.0.1")],
        [add_nanosecond(MIDNIGHT, 256), MIDNIGHT + timedelta(microseconds=1), add_nanosecond(MIDNIGHT, 1), MIDNIGHT],
    ],
)
def test_comparable_values_sort_as_in_python(keys):
    assert sorted(keys, key=encode_key) == sorted(keys)


@pytest.mark.parametrize("options", [{"combine": sum}, {"reduce": lambda key, values: [(key, len(values))]}])
def test_groups_match_a_dict_and_have_the_first_key(options):
    expected = {}
    for key in 3 * KEYS:
        expected[key] = expected.get(key, 0) + 1

    output = run_stage(zmr.Job(**options), [(key, 1) for key in 3 * KEYS], map_count=5, reducer_count=3)

    assert dict(output.records) == expected
    assert sorted(type(key).__name__ for key, _ in output.records) == sorted(type(key).__name__ for key in expected)


def test_repeated_hour_inside_a_value_is_two_keys():
    hours = [datetime(2024, 10, 27, 2, fold=fold, tzinfo=ZoneInfo("Europe/Berlin")) for fold in (0, 1)]
    assert len(run_stage(zmr.Job(combine=sum), [(Point(hour), 1) for hour in hours]).records) == 2


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (Decimal("NaN"), "NaN"),
        (Decimal("sNaN"), "NaN"),
        (frozenset({math.nan}), "NaN"),
        (Decimal("1e-999999999"), "10,000 digits"),
        (Fraction(1, 1 << 40_000), "10,000 digits"),
        (Point([1]), "type list"),
        (Name("a"), "type Name"),
        (MutablePoint(1), "type MutablePoint"),
        (object(), "type object"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_value_without_a_canonical_encoding_is_rejected(key, message):
    with pytest.raises(InvalidOutputError, match=message):
        validate_key(key)


def test_classes_defined_in_the_job_are_grouped_across_processes_and_written(embedded_cluster, tmp_path):
    color_class = enum.Enum("Color", {"RED": "red"})
    pair_class = dataclasses.make_dataclass("Pair", ["a", "b"], frozen=True)
    keys = [Decimal("0.10"), UUID(int=1), color_class.RED, frozenset({10, 9}), pair_class(1, "x")]
    (tmp_path / "in.txt").write_text("line\n" * 6)
    job = zmr.Job(map=lambda _: [(key, Decimal("1.10")) for key in keys], combine=sum, reducers=2)

    embedded_cluster.run(job, input=tmp_path / "in.txt", output=tmp_path / "out", split_size=10)

    lines = [line for path in (tmp_path / "out").glob("part-*") for line in path.read_text().splitlines()]
    expected_keys = ["0.10", f'"{UUID(int=1)}"', '"red"', "[9,10]", '{"a":1,"b":"x"}']
    assert sorted(lines) == sorted(f"[{key},6.60]" for key in expected_keys)
