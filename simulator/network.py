"""A network that drops, delays, reorders and duplicates messages, and whose links can be cut in one direction."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

from simulator.clock import ENVIRONMENT, Clock, Process

MASTER, PUB = "master", "pub"
"""The master's two sockets, as endpoints of a link. Every other endpoint is a host name."""
LATENCY_SECONDS = 0.002

Link = tuple[str, str]
"""The sending and the receiving endpoint."""


@dataclass(frozen=True)
class FaultRates:
    """The probability of each network fault, for each message."""

    drop: float = 0.0
    duplicate: float = 0.0
    delay: float = 0.0
    max_delay_seconds: float = 0.0


class Network:
    """Delivers messages between simulated processes."""

    def __init__(self, clock: Clock, random: Random) -> None:
        self._clock = clock
        self._random = random
        self._cut_counts: Counter[Link] = Counter()
        self.fault_rates = FaultRates()
        self.drop_filter: Callable[[Any], bool] = lambda _: False
        """Returns True for the messages to drop."""

    def cut_links(self, links: list[Link], seconds: float) -> None:
        """Drop all messages on `links` for `seconds`."""
        self._cut_counts.update(links)
        self._clock.call_later(seconds, ENVIRONMENT, self._cut_counts.subtract, links)

    def send_message(self, link: Link, receiver: Process, handler: Callable[[Any], object], message: object) -> None:
        """Schedule `handler(message)` in `receiver`, subject to the faults of `link`."""
        rates, random = self.fault_rates, self._random
        if self._cut_counts.get(link) or random.random() < rates.drop or self.drop_filter(message):
            return
        for _ in range(2 if random.random() < rates.duplicate else 1):
            delay_seconds = random.random() * rates.max_delay_seconds if random.random() < rates.delay else 0.0
            self._clock.call_later(LATENCY_SECONDS + delay_seconds, receiver, handler, message)
