"""Builds a random graph of datasets, and computes the records of each with plain Python."""

import csv
import json
import operator
import random
from collections import Counter
from copy import deepcopy
from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import record_functions as functions

import zmr
from zmr.shuffle import key_codec, key_column
from zmr.shuffle.key_order import compute_hash_prefixes

MAX_JOIN_RECORDS = 6000
JOIN_TYPES = ("inner", "left", "right", "outer", "semi", "anti")


@dataclass
class Model:
    """A dataset, and the records that it must have. With `has_pairs`, these are pairs with valid keys."""

    dataset: zmr.Dataset
    records: list
    has_pairs: bool = False


def sort_by_hash(keys):
    """Return the distinct `keys` in hash order."""
    keys = list(keys)
    prefixes = compute_hash_prefixes(key_column.from_python(keys)).tolist() if keys else []
    return [key for _, _, key in sorted(zip(prefixes, map(key_codec.encode_key, keys), keys, strict=True))]


def group_pairs(pairs):
    """Return a dict with the list of each key's values, in hash order."""
    groups = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return {key: groups[key] for key in sort_by_hash(groups)}


def join_pairs(left, right, how):
    """Return the records of `Dataset.join`."""
    if how == "right":
        return [(key, values[::-1]) for key, values in join_pairs(right, left, "left")]
    if how == "outer":
        unmatched = [(key, (None, value)) for key, value in join_pairs(right, left, "anti")]
        return join_pairs(left, right, "left") + unmatched
    groups = group_pairs(right)
    if how in ("semi", "anti"):
        return [(key, value) for key, value in left if (key in groups) == (how == "semi")]
    default = [None] if how == "left" else []
    return [(key, (value, other)) for key, value in left for other in groups.get(key, default)]


def have_common_key_type(models):
    """Return whether each of `models` that has a key other than None shares a key type with another one."""
    type_sets = [{key_codec.get_key_type_name(key) for key, _ in model.records} - {"None"} for model in models]
    type_sets = list(filter(None, type_sets))
    counts = Counter(name for names in type_sets for name in names)
    return len(type_sets) < 2 or all(any(counts[name] > 1 for name in names) for names in type_sets)


class GraphBuilder:
    """Adds random sources and operators to `models`. Input files are written to `directory`."""

    def __init__(self, seed, directory):
        self.random, self.directory = random.Random(seed), directory
        self.models = []
        self.history = []
        """A description of each step, for the message of a failed test."""
        self._key_factory = self.random.choice(functions.KEY_FACTORIES)
        self._record_counts = self.random.choice([[0, 1, 3, 20], [0, 40, 200, 200], [10, 300, 2500]])

    def add_source(self):
        """Add a source of a random type."""
        name = self.random.choice(["items", "items", "pairs", "pairs", "arrow", *FILE_FORMATS])
        first_number = self.random.randrange(1000)
        numbers = range(first_number, first_number + self.random.choice(self._record_counts))
        rows = list(map(functions.make_row, numbers))
        if name == "arrow":
            model = Model(zmr.from_arrow(pa.Table.from_pylist(rows, ROW_SCHEMA)), rows)
        elif name in FILE_FORMATS:
            model = self._write_files(name, rows)
        else:
            records = list(map(self._draw_pair_function() if name == "pairs" else self._draw_value_function(), numbers))
            model = Model(zmr.from_items(records), records, has_pairs=name == "pairs")
        self._add_model(model, name)

    def add_operator(self):
        """Apply a random operator, usually to the latest dataset."""
        model = self.models[-1] if self.random.random() < 0.7 else self.random.choice(self.models)
        method = self.random.choice(self.OPERATORS)
        self.history.append(f"{method.__name__} of {self._find_index(model)}")
        self._add_model(method(self, model), "result")

    def _add_model(self, model, description):
        self.history.append(f"  {len(self.models)} = {description}: {len(model.records)} records")
        self.models.append(model)

    def _find_index(self, model):
        return next(index for index, other in enumerate(self.models) if other is model)

    def _draw_argument(self, *choices):
        self.history.append(f"  argument {(choice := self.random.choice(choices))!r}")
        return choice

    def _draw_other_model(self):
        return self.models[self._draw_argument(*range(len(self.models)))]

    def _draw_key_function(self, factory=None):
        key_count, is_skewed = self.random.choice([1, 6, 50, 5000]), self.random.random() < 0.3
        return partial(functions.make_key, factory or self._key_factory, key_count, is_skewed)

    def _draw_value_function(self):
        return partial(functions.make_value, self.random.choice(functions.VALUE_FACTORIES))

    def _draw_pair_function(self):
        return partial(functions.make_pair, self._draw_key_function(), self._draw_value_function())

    def _write_files(self, name, rows):
        write_rows, read_files, convert_row = FILE_FORMATS[name]
        directory = self.directory / f"input-{len(self.models)}"
        directory.mkdir()
        boundaries = sorted(self.random.randint(0, len(rows)) for _ in range(self.random.randrange(3)))
        for index, (start, end) in enumerate(pairwise([0, *boundaries, len(rows)])):
            write_rows(directory / f"{index}.{name}", rows[start:end])
        return Model(read_files(directory), list(map(convert_row, rows)))

    def _map_records(self, model, function, *, has_pairs=False):
        return Model(model.dataset.map(function), list(map(function, model.records)), has_pairs)

    def _require_pairs(self, model):
        return model if model.has_pairs else self._map_records(model, self._draw_pair_function(), has_pairs=True)

    def _map_values(self, model, function):
        model = self._require_pairs(model)
        return Model(model.dataset.map_values(function), [(key, function(value)) for key, value in model.records], True)

    def _apply_map(self, model):
        return self._map_records(model, self._draw_value_function())

    def _apply_map_values(self, model):
        return self._map_values(model, self._draw_value_function())

    def _apply_flat_map(self, model):
        records = functions.repeat_records(model.records)
        return Model(model.dataset.flat_map(functions.repeat_record), records, model.has_pairs)

    def _apply_filter(self, model):
        function = partial(functions.is_selected, self._draw_argument(1, 2, 5, 5, 9, 9))
        return Model(model.dataset.filter(function), list(filter(function, model.records)), model.has_pairs)

    def _apply_key_by(self, model):
        function = self._draw_key_function()
        return Model(model.dataset.key_by(function), [(function(record), record) for record in model.records], True)

    def _apply_keys(self, model):
        model = self._require_pairs(model)
        return Model(model.dataset.keys(), [key for key, _ in model.records])

    def _apply_values(self, model):
        model = self._require_pairs(model)
        return Model(model.dataset.values(), [value for _, value in model.records])

    def _apply_map_partitions(self, model):
        records = functions.repeat_records(model.records)
        return Model(model.dataset.map_partitions(functions.repeat_records), records, model.has_pairs)

    def _apply_map_batches(self, model):
        batch_size = self._draw_argument(None, 7, 100)
        if self._draw_argument("list", "arrow") == "list":
            dataset = model.dataset.map_batches(functions.repeat_records, batch_size=batch_size, batch_format="list")
            return Model(dataset, functions.repeat_records(model.records), model.has_pairs)
        if not all(type(row) is dict and list(map(type, row.values())) == [int, str] for row in model.records):
            model = self._map_records(model, functions.make_row)
        records = [row | {"id": -row["id"]} for row in model.records]
        return Model(model.dataset.map_batches(functions.negate_ids, batch_size=batch_size), records)

    def _apply_pipe(self, model):
        model = self._map_records(model, functions.make_line)
        return Model(model.dataset.pipe("tr a-z A-Z"), list(map(str.upper, model.records)))

    def _apply_sample(self, model):
        fraction, seed = self._draw_argument(0, 0.3, 0.5, 0.8, 1), self.random.randrange(100)
        draws = np.random.Generator(np.random.PCG64(seed)).random(len(model.records))
        records = [record for record, draw in zip(model.records, draws, strict=True) if draw < fraction]
        return Model(model.dataset.sample(fraction, seed), records, model.has_pairs)

    def _apply_union(self, model):
        models = [model, *(self._draw_other_model() for _ in range(self.random.choice([0, 1, 1, 2])))]
        dataset = model.dataset.union(*(other.dataset for other in models[1:]))
        records = [record for other in models for record in other.records]
        return Model(dataset, records, all(other.has_pairs for other in models))

    def _apply_limit(self, model):
        record_count = self._draw_argument(0, 1, len(model.records) // 2, len(model.records) // 2, 100_000)
        return Model(model.dataset.limit(record_count), model.records[:record_count], model.has_pairs)

    def _apply_zip_with_index(self, model):
        return Model(model.dataset.zip_with_index(), [(record, index) for index, record in enumerate(model.records)])

    def _apply_repartition(self, model):
        partition_count = self._draw_argument(1, 2, 5)
        dataset = model.dataset.repartition(partition_count)
        if self._draw_argument(False, False, True):
            dataset.persist()
        if not self._draw_argument(False, True):
            return Model(dataset, model.records, model.has_pairs)
        boundaries = [len(model.records) * index // partition_count for index in range(partition_count + 1)]
        records = [functions.compute_checksum(model.records[start:end]) for start, end in pairwise(boundaries)]
        return Model(dataset.map_partitions(functions.summarize_partition), records)

    def _apply_reduce_by_key(self, model):
        merge, factory = self._draw_argument(
            (operator.add, int),
            (lambda a, b: a + b, hex),
            (min, float),
            (max, str),
            (functions.extend_list, lambda number: [number % 100]),
        )
        model = self._map_values(model, partial(functions.make_value, factory))
        records = [(key, reduce(merge, deepcopy(values))) for key, values in group_pairs(model.records).items()]
        return Model(model.dataset.reduce_by_key(merge), records, True)

    def _apply_aggregate_by_key(self, model):
        model = self._require_pairs(model)
        groups = group_pairs(model.records)
        records = [(key, reduce(functions.append_checksum, values, [])) for key, values in groups.items()]
        return Model(
            model.dataset.aggregate_by_key([], functions.append_checksum, functions.extend_list), records, True
        )

    def _apply_group_by_key(self, model):
        sort_values = self._draw_argument(False, False, True, functions.compute_rank)
        model = self._map_values(model, functions.make_line) if sort_values is True else self._require_pairs(model)
        key_function = {False: lambda _: 0, True: None}.get(sort_values, sort_values)
        records = [(key, tuple(sorted(values, key=key_function))) for key, values in group_pairs(model.records).items()]
        return Model(model.dataset.group_by_key(sort_values), records, True)

    def _apply_count_by_value(self, model):
        if self._draw_argument("keys", "keys", "words") == "words":
            model = self._map_records(model, functions.make_line)
            model = Model(model.dataset.flat_map(str.split), " ".join(model.records).split())
        else:
            model = self._map_records(model, self._draw_key_function())
        counts = Counter(model.records)
        return Model(model.dataset.count_by_value(), [(key, counts[key]) for key in sort_by_hash(counts)], True)

    def _apply_top_by_key(self, model):
        model, value_count = self._require_pairs(model), self._draw_argument(0, 1, 3)
        records = [
            (key, sorted(values, key=functions.compute_rank, reverse=True)[:value_count])
            for key, values in group_pairs(model.records).items()
        ]
        return Model(model.dataset.top_by_key(value_count, functions.compute_rank), records, True)

    def _apply_distinct(self, model):
        function = self._draw_key_function()
        if self._draw_argument("records", "keys") == "records":
            model = self._map_records(model, function)
            return Model(model.dataset.distinct(), sort_by_hash(dict.fromkeys(model.records)))
        groups = group_pairs((function(record), record) for record in model.records)
        return Model(model.dataset.distinct(function), [values[0] for values in groups.values()], model.has_pairs)

    def _apply_sort_by(self, model):
        function = self._draw_key_function(self.random.choice(functions.SORTABLE_KEY_FACTORIES))
        reverse = self._draw_argument(False, True)
        if self._draw_argument("records", "keys", "keys") == "records":
            model, function = self._map_records(model, function), None
        records = sorted(model.records, key=function, reverse=reverse)
        return Model(model.dataset.sort_by(function, reverse), records, model.has_pairs)

    def _apply_cogroup(self, model):
        others = [self._draw_other_model() for _ in range(self.random.choice([0, 1, 1, 1, 2]))]
        models = list(map(self._require_pairs, [model, *others]))
        if not have_common_key_type(models):
            return model
        groups = [group_pairs(other.records) for other in models]
        keys = sort_by_hash(dict.fromkeys(key for group in groups for key in group))
        records = [(key, tuple(tuple(group.get(key, ())) for group in groups)) for key in keys]
        return Model(models[0].dataset.cogroup(*(other.dataset for other in models[1:])), records, True)

    def _apply_join(self, model):
        left, right = self._require_pairs(model), self._require_pairs(self._draw_other_model())
        how, broadcast = self._draw_argument(*JOIN_TYPES), self._draw_argument(None, True, False, False)
        right_counts = Counter(key for key, _ in right.records)
        if sum(right_counts[key] for key, _ in left.records) > MAX_JOIN_RECORDS:
            how = self._draw_argument("semi", "anti")
        if not have_common_key_type([left, right]):
            return model
        dataset = left.dataset.join(right.dataset, how, broadcast=broadcast)
        joined = Model(dataset, join_pairs(left.records, right.records, how), True)
        # A join of groups repeats each of them, so the output could grow exponentially.
        is_large = len(repr(joined.records[:20])) * len(joined.records) > 20 * 2_000_000
        return self._map_values(joined, functions.compute_checksum) if is_large else joined

    def _apply_persist(self, model):
        model.dataset.persist()
        return model

    OPERATORS = (
        *(_apply_map, _apply_map_values, _apply_flat_map, _apply_filter, _apply_key_by, _apply_keys, _apply_values),
        *(_apply_map_partitions, _apply_map_batches, _apply_pipe, _apply_sample, _apply_zip_with_index),
        *(_apply_aggregate_by_key, _apply_count_by_value, _apply_top_by_key, _apply_distinct),
        *(_apply_union, _apply_limit, _apply_repartition, _apply_persist) * 2,
        *(_apply_reduce_by_key, _apply_group_by_key, _apply_sort_by, _apply_cogroup) * 2,
        *(_apply_join,) * 8,
    )


def _write_text(path, rows):
    path.write_text("".join(f"{row['name']}\n" for row in rows))


def _write_jsonl(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def _write_csv(path, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([ROW_SCHEMA.names, *(row.values() for row in rows)])


def _write_parquet(path, rows):
    pq.write_table(pa.Table.from_pylist(rows, ROW_SCHEMA), path, row_group_size=64)


def _write_warc(path, rows):
    with open(path, "w", newline="") as file:
        file.write("WARC/1.1\r\nWARC-Type: warcinfo\r\nContent-Length: 0\r\n\r\n\r\n\r\n")
        for row in rows:
            response = f"HTTP/1.1 200 OK\r\n\r\n{row['name']}"
            headers = f"WARC-Type: response\r\nWARC-Target-URI: http://example.com/\r\nContent-Length: {len(response)}"
            file.write(f"WARC/1.1\r\n{headers}\r\nContent-Type: application/http\r\n\r\n{response}\r\n\r\n")


def _read_warc_bodies(path):
    return zmr.read_warc(path).map(lambda response: response.body.decode())


ROW_SCHEMA = pa.schema({"id": pa.int64(), "name": pa.string()})
FILE_FORMATS = {
    "txt": (_write_text, zmr.read_text, operator.itemgetter("name")),
    "jsonl": (_write_jsonl, zmr.read_jsonl, dict),
    "ndjson": (_write_jsonl, partial(zmr.read_records, reader="jsonl"), dict),
    "csv": (_write_csv, zmr.read_csv, lambda row: row | {"id": str(row["id"])}),
    "parquet": (_write_parquet, zmr.read_parquet, dict),
    "warc": (_write_warc, _read_warc_bodies, operator.itemgetter("name")),
}
"""By file extension: a writer of rows, the source that reads the files, and the record that it returns for a row."""
