"""How datasets are executed: what is computed, stored, read and deleted, and which choices the optimizer makes."""

import gc
import operator
import re
import subprocess
import sys
from datetime import UTC, datetime, timedelta, timezone
from functools import partial
from pathlib import Path

import pytest
from task_probes import log_call, wait_for_processes

import zmr
from tests.support.cluster import wait_until, write_file

SLOT_COUNT = 4


@pytest.fixture(scope="module", autouse=True)
def work_directory(tmp_path_factory):
    """The work directory of the cluster on which all actions of this module run."""
    directory = tmp_path_factory.mktemp("work")
    with zmr.Cluster(slots=SLOT_COUNT, work_directory=directory):
        yield directory


def list_stored_files(directory):
    return list(Path(directory).rglob("*.columns"))


def test_shared_dataset_is_computed_once(tmp_path):
    pairs = zmr.from_items(range(100)).map(partial(log_call, tmp_path / "calls")).key_by(lambda number: number % 10)
    joined = pairs.join(pairs.reduce_by_key(max), how="outer")

    zmr.run([joined.write_jsonl(tmp_path / "a", lazy=True), pairs.sort_by().write_jsonl(tmp_path / "b", lazy=True)])

    assert (tmp_path / "calls").stat().st_size == 100


def test_independent_stages_run_concurrently(tmp_path):
    (barrier := tmp_path / "barrier").mkdir()
    branches = [zmr.from_items([name]).map(partial(wait_for_processes, barrier, 2)).distinct() for name in "ab"]

    assert branches[0].union(branches[1]).collect() == ["a", "b"]


@pytest.mark.parametrize("source", ["items", "lines", "groups"])
def test_short_input_uses_every_slot(tmp_path, source):
    (barrier := tmp_path / "barrier").mkdir()
    dataset = {
        "items": zmr.from_items(range(40)),
        "lines": zmr.read_text(write_file(tmp_path / "in.txt", "line\n" * 40)),
        "groups": zmr.from_items(range(40)).count_by_value(),
    }[source]

    assert dataset.map(partial(wait_for_processes, barrier, SLOT_COUNT)).count() == 40


def test_intermediate_is_deleted_after_its_last_consumer(tmp_path):
    output = tmp_path / "out"
    dataset = zmr.from_items(range(10))
    for _ in range(6):
        dataset = dataset.distinct().map(abs).repartition(1)
    file_counts = dataset.map_partitions(lambda _: [len(list(output.rglob("*.columns")))])

    file_counts.write_jsonl(output, reducers=1)

    assert 1 <= next(iter(zmr.read(output))) <= 2
    assert sorted(path.name for path in output.iterdir()) == ["_SUCCESS", "part-00000.jsonl"]


def test_persisted_dataset_is_computed_once_and_deleted(tmp_path, work_directory):
    numbers = zmr.from_items(range(10)).map(partial(log_call, tmp_path / "calls")).persist()

    assert (numbers.sum(), numbers.count(), numbers.take(2)) == (45, 10, [0, 1])
    assert (tmp_path / "calls").stat().st_size == 10 and list_stored_files(work_directory)

    numbers.unpersist()
    gc.collect()
    wait_until(lambda: not list_stored_files(work_directory), "the persisted records to be deleted")
    assert numbers.count() == 10 and (tmp_path / "calls").stat().st_size == 20


def test_persisted_dataset_is_not_shuffled_again(tmp_path):
    counts = zmr.from_items(range(1000)).map(lambda number: number % 100).count_by_value().persist()
    counts.count()
    regrouped = counts.join(counts.map_values(str)).cogroup(counts).map_values(len).reduce_by_key(max)

    report = regrouped.write_jsonl(tmp_path / "out")

    assert report.outputs[0].record_count == 100 and "zmr.shuffle_bytes" not in report.counters
    assert "no shuffle, since the input is already partitioned" in regrouped.explain()


@pytest.mark.parametrize("action", [lambda lines: lines.take(5), lambda lines: lines.limit(5).collect()])
def test_take_and_limit_read_only_what_they_need(tmp_path, action):
    lines = zmr.read_text(write_file(tmp_path / "in.txt", "a line of text\n" * 1_000_000))

    assert action(lines.map(partial(log_call, tmp_path / "calls"))) == ["a line of text"] * 5
    assert (tmp_path / "calls").stat().st_size <= 5 * SLOT_COUNT


@pytest.mark.parametrize("record", ["x" * 10_000, {"text": "x" * 10_000}, [0] * 2000], ids=["str", "dict", "list"])
def test_collect_refuses_records_beyond_max_size(record):
    dataset = zmr.from_items(range(200)).map(lambda _: record)

    with pytest.raises(zmr.UsageError, match=r"200 records of collect at .* exceeds the limit of 1 ?MB.*iter_records"):
        dataset.collect(max_size="1MB")
    assert sum(1 for _ in dataset.iter_records()) == 200


def test_reducer_count_follows_the_input_of_each_stage(tmp_path, monkeypatch):
    monkeypatch.setattr("zmr.planner.splits.compute_default_reducer_count", lambda size: 1 + size // 100_000)
    large = zmr.from_items(range(500)).map(lambda number: (number, "x" * 1000)).repartition(2)
    small = large.reduce_by_key(max).map(lambda pair: pair[0] % 3).distinct()

    report = small.write_jsonl(tmp_path / "out", sequential=True)

    assert [step.reducers.total for step in report.steps] == [0, 6, 1]


@pytest.mark.parametrize(("memory", "strategy"), [("512MB", "broadcast stage 0"), ("64KB", "merge with stage")])
def test_join_strategy_follows_the_size_of_the_right_side(tmp_path, memory, strategy):
    joined = zmr.from_items(range(1000)).key_by(abs).join(zmr.from_items(range(500)).key_by(abs))

    assert strategy in joined.explain(analyze=True, memory=memory)
    report = joined.write_jsonl(tmp_path / "out", memory=memory)
    assert ("zmr.shuffle_bytes" in report.counters) == strategy.startswith("merge")


def test_skewed_join_key_is_split_between_reducers(tmp_path):
    left = zmr.from_items(range(40)).flat_map(lambda _: [("hot", index) for index in range(5000)])
    joined = left.join(zmr.from_items([("hot", 1)]), broadcast=False)

    report = joined.write_parquet(tmp_path / "out", reducers=4)

    sizes = max((step.partition_bytes for step in report.steps[:-1]), key=sum)
    assert report.outputs[0].record_count == 200_000 and max(sizes) < sum(sizes) / 2
    assert "skewed keys split between reducers" in joined.explain()


def test_counters_are_exact_across_stages(tmp_path):
    def count_call(name, record):
        zmr.count(name)
        return record

    lines = zmr.read_text(write_file(tmp_path / "in.txt", "".join(f"{number}\n" for number in range(300))))
    pairs = lines.map(partial(count_call, "read")).sort_by(int).map(partial(count_call, "sorted")).key_by(len)
    joined = pairs.join(pairs.reduce_by_key(max), how="outer", broadcast=False).map(partial(count_call, "joined"))

    counters = joined.write_jsonl(tmp_path / "out", reducers=3).counters

    assert [counters[name] for name in ("read", "sorted", "joined")] == [300] * 3


@pytest.mark.parametrize(
    "apply_operator",
    [
        lambda pairs: pairs,
        lambda pairs: pairs.map_batches(list, batch_format="list"),
        lambda pairs: zmr.from_items(pairs.top(3)[::-1]),
        lambda pairs: pairs.sort_by(operator.itemgetter(0)),
        lambda pairs: pairs.join(zmr.from_items([(0, None)]), how="semi"),
        lambda pairs: pairs.group_by_key().flat_map(lambda group: [(group[0], value) for value in group[1]]),
    ],
)
def test_mutable_value_has_its_content_at_the_yield(apply_operator):
    def yield_growing_list(_):
        numbers = []
        for number in range(3):
            numbers.append(number)
            yield 0, numbers

    pairs = zmr.from_items([None]).flat_map(yield_growing_list)

    assert apply_operator(pairs).collect() == [(0, [0]), (0, [0, 1]), (0, [0, 1, 2])]


def test_mutation_affects_neither_another_branch_nor_another_match():
    def append_item(pair):
        pair[1][1].append("item")
        return pair[1][1]

    right = zmr.from_items([(0, [])]).persist()
    mutated = zmr.from_items([(0, "a"), (0, "b")]).join(right).map(append_item)

    assert mutated.union(right.values()).collect() == [["item"], ["item"], []]


@pytest.mark.parametrize("options", [{"broadcast": True}, {"broadcast": False}, {}], ids=["right", "merge", "left"])
def test_join_preserves_each_of_equal_left_keys(options):
    instant = datetime(2020, 1, 1, tzinfo=UTC)
    keys = [1.0, 1, True, instant, instant.astimezone(timezone(timedelta(hours=2)))]
    right = zmr.from_items([instant, *range(500)]).key_by(lambda key: key)

    joined = zmr.from_items([(key, None) for key in keys]).join(right, **options).keys().collect(memory="64KB")

    assert list(map(repr, joined)) == list(map(repr, keys))


def test_chain_of_2000_operators_runs():
    dataset = zmr.from_items([0, 1])
    for _ in range(500):
        dataset = dataset.map(lambda number: number + 1).flat_map(lambda number: [number]).key_by(abs).values()

    assert dataset.collect() == [500, 501]
    assert re.fullmatch(r"<zmr\.Dataset … → .{,120}>", repr(dataset))


def test_long_chain_of_unfused_operators_keeps_its_partitions():
    dataset = zmr.from_items(range(4)).repartition(2)
    for _ in range(400):
        dataset = dataset.map_partitions(iter)

    assert dataset.map_partitions(lambda numbers: [sum(numbers)]).collect(sequential=True) == [1, 5]


def test_one_task_holds_at_most_four_broadcast_tables():
    joined, right = zmr.from_items([(0, 1)]), zmr.from_items([(0, 2)])
    for _ in range(6):
        joined = joined.join(right, how="semi", broadcast=True)

    stages = re.split(r"^stage ", joined.explain(), flags=re.MULTILINE)

    assert [count for stage in stages if (count := stage.count("broadcast"))] == [4, 2]
    assert joined.collect() == [(0, 1)]


def test_classes_of_a_script_survive_items_and_persistence(tmp_path):
    source = """
        import dataclasses, enum, zmr

        class Color(enum.Enum):
            RED = 1

        @dataclasses.dataclass(frozen=True)
        class Item:
            color: Color

        @dataclasses.dataclass
        class Result:
            item: Item

        results = zmr.from_items([Item(Color.RED)] * 2).distinct().map(Result).persist()
        assert results.count(slots=1) == 1
        assert results.repartition(2).collect(slots=1) == [Result(Item(Color.RED))]
        assert results.map(lambda result: result.item.color is Color.RED).collect(slots=1) == [True]
    """

    subprocess.run([sys.executable, write_file(tmp_path / "script.py", source)], check=True, timeout=120)
