"""A digest of a code object that does not depend on its file name, line numbers or line breaks."""

import dis
import hashlib
import inspect
import re
from bisect import bisect_left
from collections.abc import Iterator
from types import CodeType

_NO_OP_OPCODES = ("NOP", "NOT_TAKEN", "EXTENDED_ARG")
_FUSED_PAIR = re.compile(r"((?:LOAD|STORE)_FAST)_((?:LOAD|STORE)_FAST)")


def digest_code(code: CodeType) -> str:
    """Return a digest of the behaviour of `code`."""
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_qualname, code.co_names, code.co_varnames, code.co_cellvars, code.co_freevars
    docstring = code.co_consts[0] if code.co_flags & inspect.CO_HAS_DOCSTRING else None
    return hashlib.sha256(ascii((signature, names, docstring, _normalize_instructions(code))).encode()).hexdigest()


def _normalize_instructions(code: CodeType) -> list[object]:
    instructions = list(_iter_instructions(code))
    offsets = [offset for offset, _, _, _ in instructions]
    handlers = {
        offset: (bisect_left(offsets, entry.target), entry.depth, entry.lasti)
        for entry in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        for offset in range(entry.start, entry.end, 2)
    }
    normalized: list[object] = []
    for offset, name, operand, jump_target in instructions:
        if name == "STORE_NAME" and code.co_names[int(str(operand))] == "__firstlineno__":
            normalized[-1] = None  # The line number of a class statement.
        if jump_target is not None:
            operand = bisect_left(offsets, jump_target)
        normalized.append((name, operand, handlers.get(offset)))
    return normalized


def _iter_instructions(code: CodeType) -> Iterator[tuple[int, str, object, int | None]]:
    """Yield the offset, name, operand and jump target of each instruction.

    The compiler keeps a NOP for a line that has no other instruction, and fuses two instructions only within a line.
    """
    for instruction in dis.get_instructions(code):
        name = instruction.opname.replace("_BORROW", "")
        if pair := _FUSED_PAIR.fullmatch(name):
            for single_name, index in zip(pair.groups(), divmod(instruction.arg or 0, 16), strict=True):
                yield instruction.offset, single_name, index, None
        elif instruction.opcode in dis.hasconst:
            yield instruction.offset, name, _normalize_constant(instruction.argval), None
        elif name not in _NO_OP_OPCODES:
            yield instruction.offset, name, instruction.arg, instruction.jump_target


def _normalize_constant(value: object) -> object:
    if isinstance(value, CodeType):
        return {"code": digest_code(value)}
    if isinstance(value, frozenset):
        return sorted(ascii(_normalize_constant(item)) for item in value)
    if isinstance(value, tuple):
        return tuple(map(_normalize_constant, value))
    if type(value) is int:
        return {"int": hex(value)}  # The decimal form has a length limit.
    return value
