"""Detects a join whose sides have no key type in common, and which therefore cannot match any record."""

from collections import defaultdict
from collections.abc import Iterable

from zmr.master.task_failures import JobAbortError


class JoinKeyTypes:
    """The key types that the tasks of one stage have reported. `input_names` orders the sides of a `Job` join."""

    def __init__(self, input_names: tuple[str, ...]) -> None:
        self._input_names = input_names
        self._types: defaultdict[str, defaultdict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        """By join label and side name."""

    def add_types(self, join_key_types: Iterable[tuple[str, str, str]]) -> None:
        """Record the `join_key_types` of one task."""
        for label, side, type_name in join_key_types:
            self._types[label][side].add(type_name)

    def check_joins(self) -> None:
        """Raise `JobAbortError` if a side of a join shares no key type with any other side that has keys."""
        for label, types in sorted(self._types.items()):
            sides = list(dict.fromkeys([*filter(types.__contains__, self._input_names), *sorted(types)]))
            for side in sides:
                if len(sides) > 1 and not any(types[side] & types[other] for other in sides if other != side):
                    detail = ", but ".join(f"{name} has {' and '.join(sorted(types[name]))} keys" for name in sides)
                    suggestion = "Convert the keys of one side" if label else "Convert one side in its map"
                    join_name = label or "this join"
                    raise JobAbortError(f"no key of {side} can match in {join_name}: {detail}. {suggestion}")
