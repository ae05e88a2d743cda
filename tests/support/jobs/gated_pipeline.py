"""A branching pipeline with joins and two outputs, which a test can block at gates. See `tests.support.gated_job`."""

import operator
from pathlib import Path

from gated import KEY_COUNT, generate_padding, pass_gate

import zmr


def job(gates: Path, input_path: str, first_output: str, second_output: str, broadcast: bool):
    """Return sinks for 50 items of each input line: joined with their key's total, and the large ones by key."""

    def emit_items(line):
        pass_gate(gates, f"map{int(line)}")
        zmr.count("lines")
        for item in range(int(line) * 50, int(line) * 50 + 50):
            yield item % KEY_COUNT, (item, generate_padding(item, 200))

    def count_key(pair):
        pass_gate(gates, f"reduce{pair[0]}")
        zmr.count("keys")
        return pair

    def format_match(pair):
        key, ((item, padding), total) = pair
        pass_gate(gates, f"join{item}")
        zmr.count("matches")
        return key, item, len(padding), total

    items = zmr.read_text(input_path).flat_map(emit_items)
    numbers = items.map_values(operator.itemgetter(0))
    totals = numbers.reduce_by_key(operator.add).map(count_key)
    matches = items.join(totals, broadcast=broadcast).map(format_match)
    largest = numbers.filter(lambda pair: pair[1] % 7).top_by_key(3).join(totals, how="outer", broadcast=not broadcast)
    return [
        matches.write_jsonl(first_output, lazy=True),
        largest.sort_by(operator.itemgetter(0)).zip_with_index().write_jsonl(second_output, lazy=True),
    ]
