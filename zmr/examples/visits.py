"""Count each user's visits (sessions). A secondary sort orders each user's events by timestamp.

zmr submit zmr.examples.visits --param pause=1800 --input events/ --output visits/

An event is a line such as {"user": "ada", "ts": 1700000000}.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import zmr


def key_by_user(event: dict[str, Any]) -> Iterator[tuple[str, float]]:
    """Yield the event's user and timestamp."""
    yield event["user"], event["ts"]


def job(pause: float = 1800) -> zmr.Job:
    """Return a job in which a gap of more than `pause` seconds starts a new visit."""

    def count_visits(user: str, timestamps: Sequence[float]) -> Iterator[dict[str, Any]]:
        gap_count = sum(later - earlier > pause for earlier, later in pairwise(timestamps))
        yield {"user": user, "visits": gap_count + 1, "events": len(timestamps)}

    return zmr.Job(read="jsonl", map=key_by_user, sort_values=True, reduce=count_visits)
