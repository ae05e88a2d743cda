"""Formats a record for a message, without loading a group that is on disk."""

import reprlib
from collections.abc import Sequence
from typing import Any

from zmr.serialization.shared_references import LazyTuple


class RecordRepr(reprlib.Repr):
    """Abbreviates a `LazyTuple` like a tuple."""

    def repr_instance(self, x: Any, level: int) -> str:
        """Format an object of a type that `reprlib` does not know."""
        if isinstance(x, LazyTuple) and isinstance(x, Sequence):
            return self.repr_tuple(tuple(x[: self.maxtuple + 1]), level)
        return super().repr_instance(x, level)


format_record = RecordRepr(maxstring=200, maxother=200, maxdict=10, maxlevel=3).repr
