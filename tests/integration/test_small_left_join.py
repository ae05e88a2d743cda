"""An inner join broadcasts its left side if only that one is small."""

import zmr

MEMORY = "1MB"


def build_sides():
    left = zmr.from_items([(3.0, "c"), (1, "a"), (-1, "unmatched"), (3.0, "d")])
    return left, zmr.from_items([(index % 5, index) for index in range(5000)])


def test_small_left_side_gives_the_records_of_the_other_strategies():
    left, right = build_sides()
    expected = [
        (key, (name, index)) for key, name in [(3.0, "c"), (1, "a"), (3.0, "d")] for index in range(int(key), 5000, 5)
    ]

    for broadcast in None, True, False:
        actual = left.join(right, broadcast=broadcast).collect(memory=MEMORY, sequential=True)
        assert repr(actual) == repr(expected)


def test_large_right_side_is_not_shuffled_by_key(tmp_path):
    left, right = build_sides()

    report = left.join(right).write_jsonl(tmp_path / "output", memory=MEMORY, sequential=True)

    assert [step.output_records for step in report.steps if step.reducers.total] == [4, 3000]
