"""The vectorized conversions of Arrow arrays agree with pyarrow's."""

from decimal import Decimal

import pyarrow as pa
import pytest

from zmr.serialization.arrow_values import to_python_values

SECONDS = [None, *range(1729990800 - 3600, 1729990800 + 3600, 100), None, -(10**9), 0]
"""The repeated hour in Berlin, and other instants."""
ARRAYS = [
    *(pa.array(SECONDS, pa.timestamp("s", zone)) for zone in (None, "UTC", "+05:30", "Europe/Berlin")),
    *(pa.array(SECONDS, pa.timestamp(unit, "UTC")) for unit in ("ms", "us")),
    pa.array([0] * 40 + [253402300799], pa.timestamp("s")),
    pa.array([None, *range(-40, 40)], pa.date32()),
    *(
        pa.array([None, *(Decimal(number).scaleb(-scale) for number in range(-40, 40))], pa.decimal128(38, scale))
        for scale in (-2, 0, 2, 20)
    ),
    pa.array(["a", None, "b"] * 20).dictionary_encode(),
]


@pytest.mark.parametrize("array", ARRAYS, ids=lambda array: str(array.type))
def test_values_equal_those_of_pyarrow(array):
    for rows in (array, array[3:]):
        assert repr(to_python_values(rows)) == repr(rows.to_pylist())


def test_date_beyond_the_range_of_python_is_an_error():
    with pytest.raises((OverflowError, ValueError)):
        to_python_values(pa.array([0] * 40 + [2**30], pa.date32()))
