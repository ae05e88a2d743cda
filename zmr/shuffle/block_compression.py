"""LZ4 compression of map output. It is used only at a high ratio, because otherwise it costs more than the disk I/O."""

from collections.abc import Iterable, Iterator

import lz4.block

_COMPRESSED_PREFIX = b"\0"
"""Less than the first byte of any uncompressed payload."""
_SAMPLE_COUNT, _SAMPLE_BYTES = 4, 4000
_MIN_COMPRESSION_RATIO = 4
_MAX_PAYLOAD_BYTES = 64_000_000


def is_worth_compressing(payloads: list[bytes]) -> bool:
    """Return whether the payload of median size is compressible. A hot key's payload is not representative."""
    if max(map(len, payloads)) < _SAMPLE_BYTES:
        return False
    return _is_compressible(sorted(payloads, key=len)[(len(payloads) - 1) // 2])


def compress_payload(payload: bytes) -> bytes:
    """Return `payload` compressed, or unchanged if it exceeds `_MAX_PAYLOAD_BYTES`."""
    return payload if len(payload) > _MAX_PAYLOAD_BYTES else _COMPRESSED_PREFIX + bytes(lz4.block.compress(payload))


def _is_compressible(payload: bytes) -> bool:
    stride = max(len(payload) // _SAMPLE_COUNT, _SAMPLE_BYTES)
    samples = [payload[start : start + _SAMPLE_BYTES] for start in range(stride // 2, len(payload), stride)]
    return sum(map(len, map(lz4.block.compress, samples))) * _MIN_COMPRESSION_RATIO < sum(map(len, samples))


def decompress_payloads(payload_lists: Iterable[list[bytes]]) -> Iterator[list[bytes]]:
    """Yield the decompressed lists. A list with compressed payloads is split, because each payload may be large."""
    for payloads in payload_lists:
        if not min(payloads).startswith(_COMPRESSED_PREFIX):
            yield payloads
            continue
        for payload in payloads:
            yield [lz4.block.decompress(payload[1:]) if payload.startswith(_COMPRESSED_PREFIX) else payload]
