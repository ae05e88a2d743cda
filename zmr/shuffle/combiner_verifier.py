"""Detects a combiner whose result depends on how a key's values are divided between its calls, such as a mean."""

import dataclasses
import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from itertools import islice, repeat
from types import FunctionType
from typing import Any

import numpy as np

from zmr.errors import UsageError, format_error
from zmr.graph.operators import Aggregation
from zmr.serialization.function_references import get_names
from zmr.shuffle.arrow_buffers import Array, take_rows
from zmr.shuffle.grouping import GroupBatch
from zmr.shuffle.spilled_values import SpilledValues
from zmr.shuffle.value_column import from_python, to_python
from zmr.task_context import current_task

type CombineFunction = Callable[[list[Any]], Any]

_MAX_GROUPS = 64
_MAX_VARIED_GROUPS = 4
"""A group of equal values hides the error of a mean, so only the other groups count towards this limit."""
_MAX_SAMPLED_BYTES = 200_000
_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 3, 12
_RANDOMNESS_TRIALS = 50
_SEEDING_FUNCTIONS = {"Random", "RandomState", "default_rng"}
_INEXACT_TYPES = (float, complex, Decimal, np.inexact)
_DOUBLE_TOLERANCE = 1e-11


class CombinerVerifier:
    """Compares `combine(values)` with the combination of uneven subsets, on the first groups of one task."""

    def __init__(self, combine: CombineFunction, *, is_trusted: bool) -> None:
        self._aggregation = combine if isinstance(combine, Aggregation) else None
        self._merge, self._fold = combine, self._aggregation and self._aggregation.fold
        is_sampler = _is_seeded_sampler(self._aggregation.merge if self._aggregation else combine)
        self._remaining_groups = 0 if is_sampler or (is_trusted and not self._fold) else _MAX_GROUPS
        self._remaining_varied_groups = _MAX_VARIED_GROUPS
        self._remaining_bytes = _MAX_SAMPLED_BYTES

    def verify_groups(self, groups: GroupBatch) -> None:
        """Raise `UsageError` if the result for one of the groups depends on how its values are divided."""
        for index in range(len(groups)):
            if min(self._remaining_groups, self._remaining_varied_groups, self._remaining_bytes) <= 0:
                return
            sample = _sample_values(groups, index)
            # The extra calls must not add to the job's counters.
            counters, current_task.counters = current_task.counters, defaultdict(int)
            try:
                mismatch = self._find_mismatch(sample)
            finally:
                current_task.counters = counters
            values = to_python(sample)
            if mismatch:
                key = reprlib.repr(groups.keys.get_key(index))
                raise UsageError(self._describe_error(f"for key {key} and values={reprlib.repr(values)}, {mismatch}"))
            if not all(_are_equivalent(values[0], value, 0) for value in values[1:]):
                self._remaining_varied_groups -= 1
            self._remaining_groups -= 1
            self._remaining_bytes -= sample.nbytes

    def verify_values(self, values: list[Any]) -> None:
        """As `verify_groups`, for the partial results of an action."""
        if (
            len(values) > 1
            and self._remaining_groups
            and (mismatch := self._find_mismatch(_sample_column(from_python(values))))
        ):
            raise UsageError(self._describe_error(f"for the partial results values={reprlib.repr(values)}, {mismatch}"))

    def _describe_error(self, example: str) -> str:
        if not self._aggregation:
            requirement = "combine must give the same result when it runs on its own results"
            suggestion = "Combine a partial result, such as (total, count), and finish in reduce"
            return f"{requirement}, but {example}. {suggestion}"
        requirement = f"the result of {self._aggregation.origin} must not depend on how the values are divided"
        suggestion = "Use an associative function"
        if self._fold:
            suggestion = "merge must agree with add, and merging with initial must change nothing"
        return f"{requirement}, but {example.replace('combine(', 'aggregate(')}. {suggestion}"

    def _find_mismatch(self, sample: Array) -> str | None:
        merge, combine = self._merge, self._fold or self._merge
        groupings: dict[str, CombineFunction] = {
            "combine(values[:-1]), values[-1]": lambda items: merge([combine(items[:-1]), items[-1]]),
            "combine(values[:1]), combine(values[1:])": lambda items: merge([combine(items[:1]), combine(items[1:])]),
        }
        if self._fold:  # It takes only folded values.
            del groupings["combine(values[:-1]), values[-1]"]
        # Each call decodes the sample again, because a combiner may modify its values.
        try:
            expected = combine(to_python(sample))
        except Exception:
            return None  # If the real group fails too, that call reports it.
        tolerance = _compute_tolerance([to_python(sample), expected])

        def is_random(function: CombineFunction, result: Any) -> bool:
            results = (function(to_python(sample)) for _ in range(_RANDOMNESS_TRIALS))
            return not all(_are_equivalent(result, other, tolerance) for other in results)

        for arguments, combine_subsets in groupings.items():
            expression = f"combine([{arguments}])"
            try:
                actual = combine_subsets(to_python(sample))
            except Exception as error:
                return f"{expression} raises {format_error(error)}"
            if not _are_equivalent(expected, actual, tolerance):
                if is_random(combine, expected) or is_random(combine_subsets, actual):
                    self._remaining_groups = 0
                    return None
                return f"combine(values) is {reprlib.repr(expected)} and {expression} is {reprlib.repr(actual)}"
        return None


def _is_seeded_sampler(combine: object) -> bool:
    """Return whether `combine` creates a random generator. With a fixed seed, repeated calls show no randomness."""
    return isinstance(combine, FunctionType) and not _SEEDING_FUNCTIONS.isdisjoint(get_names(combine))


def _sample_values(groups: GroupBatch, index: int) -> Array:
    """Return the first values of one group, repeated if they are too few to divide unevenly."""
    if isinstance(groups.values, SpilledValues):
        column = next(groups.values.iter_columns())
    else:
        column = groups.values[groups.starts[index] : groups.starts[index + 1]]
    return _sample_column(column)


def _sample_column(column: Array) -> Array:
    sample_size = min(max(len(column), _MIN_SAMPLE_SIZE), _MAX_SAMPLE_SIZE)
    return take_rows(column, np.arange(sample_size) % len(column))


def _get_components(value: Any) -> Mapping[Any, Any] | list[Any] | None:
    """Return the fields or the items of a composite value, or None for a scalar."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, np.ndarray):
        return list(value.ravel())
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def _iter_scalars(value: Any) -> Iterator[Any]:
    components = _get_components(value)
    if components is None:
        yield value
    for component in components.values() if isinstance(components, Mapping) else components or ():
        yield from _iter_scalars(component)


def _compute_tolerance(operands: list[Any]) -> float:
    """Return the largest difference that rounding can explain. It scales with the operands, which may cancel."""
    tolerance = 0.0
    try:
        for scalar in islice(_iter_scalars(operands), _MAX_SAMPLED_BYTES):
            if isinstance(scalar, _INEXACT_TYPES):
                epsilon = float(np.finfo(scalar.real.dtype).eps) if isinstance(scalar, np.inexact) else 0
                relative_tolerance = max(_DOUBLE_TOLERANCE, 4 * _MAX_SAMPLE_SIZE * epsilon)
                tolerance = max(tolerance, relative_tolerance * abs(complex(scalar)))
    except RecursionError, ValueError:
        return float("inf")
    return tolerance


def _are_equivalent(first: Any, second: Any, tolerance: float) -> bool:
    """Return False only if the values differ in more than rounding and the order of items."""
    try:
        return _compare_values(first, second, tolerance)
    except Exception:  # Values that cannot be compared prove nothing.
        return True


def _compare_values(first: Any, second: Any, tolerance: float) -> bool:
    if (first == second) is True:
        return True
    match _get_components(first), _get_components(second):
        case Mapping() as left, Mapping() as right:
            matches = (_compare_values(left[key], right[key], tolerance) for key in left)
            return left.keys() == right.keys() and all(matches)
        case list() as left, list() as right:
            # A union that is built with a set has its items in any order.
            if _compare_items(left, right, tolerance):
                return True
            return _compare_items(sorted(left, key=repr), sorted(right, key=repr), tolerance)
        case None, None:
            return _compare_scalars(first, second, tolerance)
    return False


def _compare_items(first: list[Any], second: list[Any], tolerance: float) -> bool:
    return len(first) == len(second) and all(map(_compare_values, first, second, repeat(tolerance)))


def _compare_scalars(first: Any, second: Any, tolerance: float) -> bool:
    if isinstance(first, _INEXACT_TYPES) or isinstance(second, _INEXACT_TYPES):
        return not abs(complex(first) - complex(second)) > tolerance  # True for NaN.
    if isinstance(first, str | bytes):
        return sorted(first) == sorted(second)  # It may be a joined set.
    if hasattr(first, "__dict__") or hasattr(first, "__slots__"):
        return True  # The state of an opaque object, such as a sketch, may depend on the order of merges.
    return bool(first == second)
