"""Fuses consecutive record operators into one generator, whose source is generated for them.

A call from Python to Python costs half as much as one from `map` or `filter`. The generator's line number and local
variables also identify the operator that failed and its input, at no cost for each record.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched
from typing import Any

from zmr.graph.operators import Operator, RecordOperator
from zmr.graph.operators import RecordOperatorType as OperatorType
from zmr.managed_functions import ManagedFunction
from zmr.serialization.record_repr import format_record
from zmr.shuffle.pair_encoder import NotAPairError

GENERATED_FILE_NAME = "<zmr operators>"

_MAX_FUSED_OPERATORS = 16
"""Python allows 20 nested blocks, and each `flat_map` adds one."""
_UNPACK = "key, value = {input} if type({input}) is tuple and len({input}) == 2 else unpack_pair({input})"
_TEMPLATES = {
    OperatorType.MAP: ["{output} = {function}({input})"],
    OperatorType.FLAT_MAP: ["outputs = {function}({input})", "for {output} in () if outputs is None else outputs:"],
    OperatorType.FILTER: ["if not {function}({input}): continue", "{output} = {input}"],
    OperatorType.MAP_VALUES: [_UNPACK, "{output} = key, {function}(value)"],
    OperatorType.KEY_BY: ["{output} = {function}({input}), {input}"],
    OperatorType.KEYS: [_UNPACK, "{output} = key"],
    OperatorType.VALUES: [_UNPACK, "{output} = value"],
    OperatorType.COUNT_ONCE: ["{output} = {input}, 1"],
}


def find_concurrent_function(operator: Operator) -> ManagedFunction | None:
    """Return the function of `operator`, if its calls may start early."""
    function = getattr(operator, "function", None)
    return function if isinstance(function, ManagedFunction) and function.max_concurrent_calls else None


def group_fusible_operators(chained: Sequence[Operator]) -> list[Operator | list[RecordOperator]]:
    """Replace each run of record operators with a list. An operator whose calls start early begins a new run."""
    steps: list[Operator | list[RecordOperator]] = []
    for operator in chained:
        if not isinstance(operator, RecordOperator):
            steps.append(operator)
        elif steps and isinstance(steps[-1], list) and not find_concurrent_function(operator):
            steps[-1].append(operator)
        else:
            steps.append([operator])
    return steps


class FusedFunction:
    """Applies `operators` to records."""

    def __init__(self, operators: Sequence[RecordOperator]) -> None:
        self._generators = list(map(_compile_generator, batched(operators, _MAX_FUSED_OPERATORS, strict=False)))

    def __call__(self, record: Any) -> Iterable[Any]:
        """Return the outputs of one record."""
        return self.map_records((record,))

    def map_records(self, records: Iterable[Any]) -> Iterable[Any]:
        """Return the outputs of all `records`, lazily."""
        for generator in self._generators:
            records = generator(records)
        return records


def _compile_generator(operators: Sequence[RecordOperator]) -> Callable[[Iterable[Any]], Iterator[Any]]:
    lines = ["def apply_operators(records):", "  try:", "    for record_0 in records:"]
    operator_indexes: dict[int, int] = {}
    indent = " " * 6
    for index, operator in enumerate(operators):
        names = {"input": f"record_{index}", "output": f"record_{index + 1}", "function": f"function_{index}"}
        for template in _TEMPLATES[operator.type]:
            lines.append(indent + template.format_map(names))
            operator_indexes[len(lines)] = index
        if operator.type is OperatorType.FLAT_MAP:
            indent += "  "
    lines.append(f"{indent}yield record_{len(operators)}")
    lines += ["  except (Exception, SystemExit) as error:", "    attribute_error(error, locals())", "    raise"]

    def attribute_error(error: BaseException, variables: dict[str, Any]) -> None:
        assert error.__traceback__
        if (index := operator_indexes.get(error.__traceback__.tb_lineno)) is None:
            return
        if isinstance(error, NotAPairError):
            error.origin = str(operators[index].origin)
            return
        note = f"in {operators[index].origin}, on the record {format_record(variables[f'record_{index}'])}"
        if isinstance(error, StopIteration):  # The generator would replace it with an error that has no note.
            replacement = RuntimeError("the function raised StopIteration")
            replacement.add_note(note)
            raise replacement from error
        error.add_note(note)

    namespace: dict[str, Any] = {f"function_{index}": operator.function for index, operator in enumerate(operators)}
    namespace |= {"attribute_error": attribute_error, "unpack_pair": _unpack_pair}
    exec(compile("\n".join(lines), GENERATED_FILE_NAME, "exec"), namespace)
    return namespace.pop("apply_operators")  # type: ignore[no-any-return]


def _unpack_pair(record: Any) -> Sequence[Any]:
    if not (isinstance(record, tuple | list) and len(record) == 2):
        raise NotAPairError(record)
    return record
