"""Join users (CSV: id, country) with their orders (JSON Lines: user, cents), and sum the orders by country.

zmr submit zmr.examples.join --input users=users.csv --input orders=orders/ --output revenue/
"""

from collections.abc import Iterator, Sequence
from typing import Any

import zmr


def key_country_by_user(user: dict[str, Any]) -> Iterator[tuple[int, str]]:
    """Yield the user's id and country."""
    yield user["id"], user["country"]


def key_amount_by_user(order: dict[str, Any]) -> Iterator[tuple[int, int]]:
    """Yield the order's user id and amount."""
    yield order["user"], order["cents"]


def sum_user_orders(user_id: int, users: Sequence[str], orders: Sequence[int]) -> Iterator[tuple[str, int]]:
    """Yield the user's country and order total. Each input's values arrive in the parameter of the same name."""
    if not users:
        zmr.count("orders of unknown users", len(orders))
    elif orders:
        yield users[0], sum(orders)


job = zmr.Job(
    read={"users": zmr.Csv(types={"id": int}), "orders": "jsonl"},
    map={"users": key_country_by_user, "orders": key_amount_by_user},
    reduce=sum_user_orders,
).then(combine=sum, write=zmr.Csv(names=["country", "cents"]))
