"""Streams a task's records through a subprocess, one line for each."""

import os
import selectors
import shlex
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from zmr.errors import FatalError, ZmrError
from zmr.formats.base import describe_value
from zmr.graph.operators import Pipe

_CHUNK_BYTES = 1 << 16
_STDERR_TAIL_BYTES = 2000


def iter_input_chunks(records: Iterable[Any], operator: Pipe) -> Iterator[bytes]:
    """Yield `records` as UTF-8 lines."""
    lines: list[str] = []
    size_bytes = 0
    for record in records:
        if not isinstance(record, str) or "\n" in record:
            raise FatalError(f"{operator.origin} needs a str with no line break, not {describe_value(record)}")
        lines.append(record)
        size_bytes += len(record) + 1
        if size_bytes >= _CHUNK_BYTES:
            yield _encode_lines(lines)
            lines, size_bytes = [], 0
    if lines:
        yield _encode_lines(lines)


def _encode_lines(lines: list[str]) -> bytes:
    return "\n".join([*lines, ""]).encode(errors="surrogateescape")


def iter_output_lines(chunks: Iterator[bytes], operator: Pipe) -> Iterator[list[str]]:
    """Run the command of `operator` with `chunks` as its input, and yield lists of the lines that it prints."""
    pending = bytearray()
    for data in _run_command(chunks, operator):
        pending += data
        if b"\n" in data:
            *lines, _ = pending[: (end := pending.rindex(b"\n") + 1)].decode(errors="surrogateescape").split("\n")
            del pending[:end]
            yield lines
    if pending:
        yield [pending.decode(errors="surrogateescape")]


def _run_command(chunks: Iterator[bytes], operator: Pipe) -> Iterator[bytes]:
    """Yield the command's stdout. Its stderr goes to the task's log."""
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(operator.command, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0)
    except OSError as error:
        raise FatalError(f"{operator.origin} cannot start {operator.command[0]}: {error.strerror}") from None
    assert process.stdin and process.stdout and process.stderr
    unwritten, stderr_tail = memoryview(b""), b""
    with process, selectors.DefaultSelector() as selector:
        try:
            os.set_blocking(process.stdin.fileno(), False)
            selector.register(process.stdin, selectors.EVENT_WRITE)
            selector.register(process.stdout, selectors.EVENT_READ)
            selector.register(process.stderr, selectors.EVENT_READ)
            while selector.get_map():
                for key, _ in selector.select():
                    if key.fileobj is process.stdin:
                        unwritten = unwritten or memoryview(next(chunks, b""))
                        with suppress(BrokenPipeError):  # A command such as `head` need not read all its input.
                            if unwritten:
                                unwritten = unwritten[os.write(key.fd, unwritten) :]
                                continue
                        selector.unregister(process.stdin)
                        process.stdin.close()
                    elif not (data := os.read(key.fd, _CHUNK_BYTES)):
                        selector.unregister(key.fileobj)
                    elif key.fileobj is process.stdout:
                        yield data
                    else:
                        os.write(2, data)
                        stderr_tail = (stderr_tail + data)[-_STDERR_TAIL_BYTES:]
            status = process.wait()
        finally:
            process.kill()
    if status:
        message = f"{shlex.join(operator.command)} exited with status {status} in {operator.origin}"
        raise ZmrError(f"{message}: {stderr_tail.decode(errors='replace').strip()}".removesuffix(": "))
