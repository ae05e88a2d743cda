"""Digests of a job's code, for its fingerprint."""

import dataclasses
import hashlib
from enum import EnumType
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

from zmr.code_package.bytecode import digest_code
from zmr.code_package.pickling import JobPickler
from zmr.graph.operators import Origin
from zmr.serialization.value_pickler import is_class_id


def compute_job_digest(value: object) -> str:
    """Return a digest that is stable across runs. A pickle is not: set order and class ids vary by process."""
    hasher = hashlib.sha256()
    _DigestPickler(SimpleNamespace(write=hasher.update)).dump(value)
    return hasher.hexdigest()


class _DigestPickler(JobPickler):
    def reducer_override(self, obj: Any) -> Any:
        reduction = super().reducer_override(obj)
        # Ignore the location of a definition. A function that reads `__file__` still has it in its globals.
        match obj, reduction:
            case FunctionType(), (_, (CodeType(), module_attributes, *_), *_):
                module_attributes.pop("__file__", None)
            case (EnumType(), (_, _, (_, (attributes, _), _), *_)) | (type(), (_, _, (dict(attributes), _), *_)):
                attributes.pop("__firstlineno__", None)
                # A dataclass's generated docstring has the repr of each default, such as an address or a set's order.
                if dataclasses.is_dataclass(obj):
                    attributes.pop("__doc__", None)
        return reduction

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) is CodeType:
            return digest_code(obj)
        if type(obj) is set or type(obj) is frozenset:
            scalar_types = (str, bytes, int, float)
            return sorted(repr(item) if type(item) in scalar_types else compute_job_digest(item) for item in obj)
        if type(obj) is Origin:
            return 0
        if type(obj) is str and is_class_id(obj):
            return 0
        return None
