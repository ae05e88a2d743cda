"""A reference implementation of grouping in plain Python, and seeded generators of random pairs."""

import dataclasses
from datetime import UTC, date, datetime, time, timedelta, timezone

UTC_PLUS_2 = timezone(timedelta(hours=2))


def get_sort_key(key):
    """Return a sort key for `key`: Python's order, with the documented order between types."""
    if isinstance(key, tuple):
        return 10, [get_sort_key(element) for element in key]
    if isinstance(key, datetime | time):
        return (5 if isinstance(key, datetime) else 7) + (key.tzinfo is not None), key
    type_ranks = {str: 0, type(None): 1, bool: 2, int: 2, float: 2, bytes: 3, date: 4, timedelta: 9}
    return type_ranks[type(key)], 0 if key is None else key


def group_pairs(pairs):
    """Return `(key, values)` for each distinct key of `pairs`, in key order."""
    values_by_key = {}
    for key, value in pairs:
        values_by_key.setdefault(key, []).append(value)
    return sorted(values_by_key.items(), key=lambda group: get_sort_key(group[0]))


@dataclasses.dataclass
class Visit:
    """A value that has no Arrow type, and so is pickled."""

    page: int


def _make_text(random):
    return "".join(random.choices("ab\0é\xff😀", k=random.randrange(4)))


def _make_boundary_integer(random):
    return random.choice([1, -1]) * 2 ** random.choice([53, 62, 63, 64, 70, 90, 1024, 1100]) + random.randint(-2, 2)


SCALAR_KEY_FACTORIES = [
    _make_text,
    lambda random: f"w{random.randrange(10 ** random.randrange(1, 6))}",
    lambda random: "https://www.example.org/" + "a" * random.randrange(20) + str(random.randrange(3000)),
    lambda random: _make_text(random) + random.choice(["", "\udc80"]),
    lambda random: bytes(random.choices([0, 1, 254, 255], k=random.randrange(4))),
    lambda random: random.randbytes(12).replace(b"\0", b""),
    lambda random: random.randint(-50, 50),
    lambda random: random.randrange(-(2**63), 2**63) >> random.randrange(20),
    lambda random: 2**64 - 1 - random.randrange(5000) * random.choice([1, 2**51]),
    _make_boundary_integer,
    lambda random: random.random() - 0.5,
    lambda random: random.randint(-20, 20) / 2,
    lambda random: random.choice(
        [0.0, -0.0, 0, 1, 1.0, True, False, None, 2.0**63, 1e300, float("inf"), -float("inf")]
    ),
    lambda random: random.random() < 0.5,
    lambda random: date(random.choice([1, 1970, 9999]), 1, random.randint(1, 9)),
    lambda random: datetime(2020, 1, 1, random.randrange(5), tzinfo=random.choice([None, UTC, UTC_PLUS_2])),
    lambda random: time(random.randrange(5), tzinfo=random.choice([None, UTC, UTC_PLUS_2])),
    lambda random: timedelta(random.choice([-999_999_999, 0, 999_999_999]), random.randrange(3)),
]

VALUE_FACTORIES = [
    _make_text,
    lambda random: "x" * random.choice([0, 300, 300, 300, 3000]),
    lambda random: random.choice(["a", "\udc80"]),
    lambda random: random.randbytes(3),
    lambda random: random.randint(-9, 9),
    lambda random: random.randrange(2**64),
    _make_boundary_integer,
    lambda random: random.choice([-0.0, 1.0, 2.5]),
    lambda random: random.random() < 0.5,
    lambda random: None,
    lambda random: random.choice([None, random.randrange(9)]),
    lambda random: random.choice([None, "a"]),
    lambda random: (random.randrange(9), _make_text(random), random.choice([None, 1.5])),
    lambda random: (random.random(), random.choice([1, "a"]), True),
    lambda random: tuple(range(random.randrange(3))),
    lambda random: random.choice([[1, 2], (1, [2]), {1: 2}, {3}, bytearray(b"a"), Visit(1), datetime(2020, 1, 2)]),
]


def choose_key_factory(random, depth=0):
    """Return a generator function for scalar keys of one type, or for tuples of them."""
    if depth < 2 and random.random() < 0.3:
        factories = [choose_key_factory(random, depth + 1) for _ in range(random.choice([0, 1, 2, 2, 3]))]
        return lambda random: tuple(make_element(random) for make_element in factories)
    return random.choice(SCALAR_KEY_FACTORIES)


def make_random_pairs(random, value_factories=VALUE_FACTORIES):
    """Return up to three runs of pairs, whose types may differ, so that chunks and map tasks differ too."""
    pairs, make_key, make_value = [], choose_key_factory(random), random.choice(value_factories)
    for _ in range(random.randint(1, 3)):
        pairs += [(make_key(random), make_value(random)) for _ in range(random.choice([1, 30, 300, 1000]))]
        make_key = random.choice([make_key, choose_key_factory(random)])
        make_value = random.choice([make_value, random.choice(value_factories)])
    return pairs
