"""Pickles the records of `from_items`. Their classes stay outside the pickles, to be sent with the job's code."""

import io
import pickle
from collections.abc import Sequence
from types import FunctionType
from typing import Any


def get_definition(index: int) -> Any:
    """Stand for the class or function with `index` in a pickle. `load_chunk` replaces this function."""
    raise AssertionError(index)


class ChunkPickler(pickle.Pickler):
    """Pickles several chunks, and collects the `definitions` that they refer to."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)
        self.definitions: dict[Any, int] = {}

    def reducer_override(self, obj: Any) -> Any:
        """Replace a class or function with its index in `definitions`."""
        if obj is get_definition or not isinstance(obj, type | FunctionType):
            return NotImplemented
        return get_definition, (self.definitions.setdefault(obj, len(self.definitions)),)

    def pickle_chunk(self, chunk: object) -> bytes:
        """Return a pickle of `chunk` that is independent of the other chunks."""
        self.dump(chunk)
        data = self._file.getvalue()
        self.clear_memo()
        self._file.seek(0)
        self._file.truncate()
        return data


def load_chunk(data: bytes, definitions: Sequence[Any]) -> Any:
    """Unpickle a result of `ChunkPickler.pickle_chunk`."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            is_placeholder = (module, name) == (__name__, get_definition.__name__)
            return definitions.__getitem__ if is_placeholder else super().find_class(module, name)

    return Unpickler(io.BytesIO(data)).load()
