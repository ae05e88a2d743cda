"""Messages between workers: requests for map output, and their responses."""

from typing import Annotated

from msgspec import Meta, Struct

from zmr.model.limits import Fingerprint
from zmr.protocol.worker_messages import Count, Partitions


class FetchRequest(Struct, frozen=True, array_like=True):
    """Requests the segments of some map outputs, in order, up to `credit_bytes`."""

    id: int
    stage_fingerprint: Fingerprint
    partitions: Partitions
    map_indexes: bytes
    """The map indexes, as `<u4`."""
    digests: bytes
    """The digest of each map output, as `<u8`."""
    skip_bytes: Count
    """The number of bytes of the first segment that the client has already received."""
    credit_bytes: Annotated[int, Meta(ge=1, le=64_000_000)]


class FetchResponse(Struct, frozen=True, array_like=True):
    """Complete segments, interleaved, or a part of one segment that exceeds the credit."""

    id: int
    segment_sizes: list[Count]
    """0 for a segment that is missing or corrupt."""
    data: bytes
    checksum: int
    error: str = ""
