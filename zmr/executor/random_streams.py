"""Gives each task an independent random number stream.

Every process unpickles or imports a job's generators in the same state, so all tasks would draw the same sequence.
"""

import dis
import hashlib
import pickle
import random
import sys
from collections.abc import Collection
from types import FunctionType
from typing import Any

from zmr.model.ids import TaskId, TaskType
from zmr.serialization.function_references import ReferenceGraph, get_variables
from zmr.serialization.value_pickler import CACHE_WRAPPER_TYPE


class RandomStreams:
    """The generators of one job. Create this before the job is loaded, to detect that it seeds a global generator."""

    def __init__(self) -> None:
        self._global_states = {id(generator): _get_state(generator) for generator in _get_global_generators()}
        self._initial_states: list[tuple[Any, Any]] = []

    def find_generators(self, root: object, package_names: Collection[str]) -> None:
        """Record the generators that `root` references through the code of `package_names`, with their states."""

        def is_user_module(name: str) -> bool:
            return name.partition(".")[0] in package_names

        graph = ReferenceGraph(root, is_user_module)
        candidates = dict(graph.objects)
        for generator in _get_global_generators():
            candidates[id(generator)] = generator
            if pickle.dumps(_get_state(generator)) == pickle.dumps(self._global_states.get(id(generator))):
                del candidates[id(generator)]
        numpy_random = sys.modules.get("numpy.random")
        types = (random.Random, numpy_random.Generator, numpy_random.RandomState) if numpy_random else random.Random
        if generators := [value for value in candidates.values() if issubclass(type(value), types)]:
            # Parameters that each process draws once, such as MinHash permutations, must be equal in all processes.
            shared_ids = ReferenceGraph(_find_initializers(graph), is_user_module).objects
            for generator in generators:
                if id(generator) not in shared_ids and not isinstance(generator, random.SystemRandom):
                    self._initial_states.append((generator, _get_state(generator)))

    def list_initial_states(self) -> list[object]:
        """Return the state that each generator had when the job was loaded."""
        return [state for _, state in self._initial_states]

    def seed_generators(self, task_id: TaskId) -> None:
        """Seed each generator from its initial state and `task_id`, so that a retry draws the same numbers."""
        # The first map keeps the initial state, so that a job of one task matches a plain Python loop.
        is_first_map = (task_id.task_type, task_id.stage_index, task_id.index) == (TaskType.MAP, 0, 0)
        for generator, state in self._initial_states:
            seed = int.from_bytes(hashlib.sha256(str(task_id).encode() + pickle.dumps(state)).digest())
            if not isinstance(generator, random.Random):
                bit_generator = _get_bit_generator(generator)
                bit_generator.state = state if is_first_map else type(bit_generator)(seed).state
            elif is_first_map:
                generator.setstate(state)
            else:
                generator.seed(seed)


def _find_initializers(graph: ReferenceGraph) -> list[FunctionType]:
    """Return the functions that compute a constant on first use: cached without arguments, or setting a None global."""
    cached = [value.__wrapped__ for value in graph.objects.values() if type(value) is CACHE_WRAPPER_TYPE]
    initializers = [value for value in cached if isinstance(value, FunctionType) and not value.__code__.co_argcount]
    for function in graph.functions:
        unset_names = {name for name, value in get_variables(function).items() if value is None}
        stores = (item for item in dis.get_instructions(function) if item.opname in ("STORE_GLOBAL", "STORE_DEREF"))
        if any(instruction.argval in unset_names for instruction in stores):
            initializers.append(function)
    return initializers


def _get_global_generators() -> list[Any]:
    numpy_module = sys.modules.get("numpy.random.mtrand")
    return [vars(random)["_inst"], *([numpy_module._rand] if numpy_module else [])]


def _get_bit_generator(generator: Any) -> Any:
    return getattr(generator, "bit_generator", None) or generator._bit_generator


def _get_state(generator: Any) -> Any:
    return generator.getstate() if isinstance(generator, random.Random) else _get_bit_generator(generator).state
