"""Defaults, and the limits that decoders enforce on every message."""

from typing import Annotated

from msgspec import DecodeError, Meta

from zmr.units import MB

HASH_SEED = "0"
SINGLE_THREAD_VARIABLES = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
"""Defaults for the environment. A slot is one core, and a float sum's rounding depends on the thread count."""
DEFAULT_MEMORY_BYTES = 512 * MB
DEFAULT_TASK_TIMEOUT_SECONDS = 600
MAX_REDUCERS = 100_000
MAX_SLOTS = 4096

# Decoders enforce these, so that no peer can name a path outside a directory or request an oversized table.
Fingerprint = Annotated[str, Meta(pattern=r"\A[0-9a-f]{0,64}\Z")]
MapCount = Annotated[int, Meta(ge=0, le=100_000_000)]
ReducerCount = Annotated[int, Meta(ge=0, le=MAX_REDUCERS)]
Offset = Annotated[int, Meta(ge=0, le=2**53)]

DECODE_ERRORS = (DecodeError, UnicodeError, RecursionError)
"""The exceptions that decoding a peer's bytes may raise."""
