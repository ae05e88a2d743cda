"""Copies the records of a generator, which may modify an object after yielding it, before the engine buffers them."""

import inspect
import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from zmr.graph.operators import Operator, PerBatch, PerSplit, Pipe, Probe
from zmr.managed_functions import ManagedFunction
from zmr.serialization.pickles import make_serializer
from zmr.serialization.shared_references import is_small_constant


def needs_copies(operator: Operator, chained: Sequence[Operator]) -> bool:
    """Return whether `operator` buffers records that a generator function before it in `chained` has yielded."""
    if not (isinstance(operator, PerBatch) or (isinstance(operator, PerSplit) and operator.retains_records)):
        return False
    for other in reversed(list(takewhile(lambda other: other is not operator, chained))):
        if isinstance(other, Pipe | Probe | PerBatch):
            break
        function = getattr(other, "function", None)
        if inspect.isgeneratorfunction(function) or isinstance(function, ManagedFunction):
            return True
    return False


def iter_copies(records: Iterable[Any]) -> Iterator[Any]:
    """Yield a copy of each mutable record. One that cannot be pickled is still valid within its task."""
    serialize = make_serializer()
    for record in records:
        if not (type(record) is str or is_small_constant(record)):
            with suppress(Exception):
                record = pickle.loads(serialize(record))
        yield record
