"""Label each node of an undirected graph with the least node name in its connected component.

python -m zmr.examples.connected_components graph.txt components/

Each input line is a node and any number of its neighbors. A round sends each changed label along one edge, so the
number of rounds grows with the diameter of the graph.
"""

import sys
from collections.abc import Iterator

import zmr


def parse_edges(line: str) -> Iterator[tuple[str, str]]:
    """Yield each edge in both directions, and a self-loop for each node, which makes it its own candidate label."""
    names = line.split()
    for name in names:
        yield name, name
    for neighbor in names[1:]:
        yield names[0], neighbor
        yield neighbor, names[0]


def update_label(joined: tuple[tuple[str, bool], str | None]) -> tuple[str, bool]:
    """Return the lesser of a node's label and the least label that it received, and whether the label changed."""
    (label, _), received_label = joined
    return (received_label, True) if received_label is not None and received_label < label else (label, False)


def find_components(lines: zmr.Dataset[str]) -> zmr.Dataset[tuple[str, str]]:
    """Return each node with its label."""
    neighbors = lines.flat_map(parse_edges).group_by_key().map_values(lambda names: sorted(set(names))).persist()
    # A state is a label, and whether the last round changed it.
    states = neighbors.map_values(lambda names: (min(names), True)).persist()
    while (changed_states := states.filter(lambda pair: pair[1][1])).count():
        senders = neighbors.join(changed_states).values()
        messages = senders.flat_map(lambda sender: [(name, sender[1][0]) for name in sender[0]])
        states = states.join(messages.reduce_by_key(min), how="left").map_values(update_label).persist()
    return states.map_values(lambda state: state[0])


if __name__ == "__main__":
    print(find_components(zmr.read_text(sys.argv[1])).write_records(sys.argv[2], "tsv").output)
