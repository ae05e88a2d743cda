"""Reading JSON documents."""

import gzip
import json
import random
import tracemalloc

import pytest

import zmr
from tests.support.format_harness import read_batches, read_blocks, read_records, save_file
from zmr.errors import FatalError
from zmr.formats.json import reader as json_reader

ROWS = [{"id": 1, "text": "é"}, {"id": 2, "text": "]"}]


@pytest.fixture(params=[1, 5, 1 << 17])
def chunk_bytes(request, monkeypatch):
    monkeypatch.setattr(json_reader, "BLOCK_BYTES", request.param)


def generate_value(random_generator, depth):
    if depth and (choice := random_generator.random()) < 0.6:
        items = [generate_value(random_generator, depth - 1) for _ in range(random_generator.randint(0, 3))]
        return items if choice < 0.3 else dict(zip(("id", "b", "c"), items, strict=False))
    text = "".join(random_generator.choices(['"', "\\", ",", "]", "{", "é", "\n", ',{"id"'], k=3))
    return random_generator.choice([text, text, 2**70, -1.5e-9, None, True, float("inf"), "\udc80"])


@pytest.mark.parametrize("seed", range(30))
def test_records_match_the_standard_library_at_any_chunk_size(tmp_path, monkeypatch, seed):
    random_generator = random.Random(seed)
    monkeypatch.setattr(json_reader, "BLOCK_BYTES", random_generator.randint(1, 200))
    values = [{"id": generate_value(random_generator, 3)} for _ in range(10)]
    values += [generate_value(random_generator, 3) for _ in range(10)]
    style = random_generator.choice([{}, {"indent": 2}, {"separators": (",", ":")}])
    assert read_records("json", save_file(tmp_path, json.dumps(values, **style))) == values
    sequence = "\n".join(json.dumps(value, **style) for value in values)
    assert read_records("json", save_file(tmp_path, sequence)) == values


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("\ufeff\r\n " + json.dumps(ROWS, indent=1).replace("\n", "\r\n") + "\r\n\r\n", ROWS),
        (json.dumps(ROWS, ensure_ascii=False).encode("utf-16"), ROWS),
        ("".join(map(json.dumps, ROWS)), ROWS),
        (json.dumps({"data": ROWS}, indent=2), [{"data": ROWS}]),
        ("[[1], [], [[2]]]", [[1], [], [[2]]]),
        ("1234", [1234]),
        ("[ ]", []),
        ("", []),
    ],
)
def test_document_is_read(tmp_path, chunk_bytes, content, expected):
    assert read_records("json", save_file(tmp_path, content), 3) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"a": 1},\n{"a": x}\n]', "line 3, byte 18: invalid JSON"),
        ("[1, 2,]", "comma"),
        ("[1,, 2]", "invalid JSON"),
        ("[,1]", "invalid JSON"),
        ("[1, 2}", "invalid JSON"),
        ("[1]\n[2]\n", "line 2.*read='jsonl'"),
        ("// note\n[1]", "// note"),
        (b'[\n"\xe9"]', "line 2.*encoding="),
        ("[" * 300_000, "nested deeper|truncated"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_invalid_document_is_refused_with_its_location(tmp_path, monkeypatch, content, message):
    for size in (len(content) // 3, 1 << 17):
        monkeypatch.setattr(json_reader, "BLOCK_BYTES", size)
        with pytest.raises(FatalError, match=message):
            read_records("json", save_file(tmp_path, content))


def test_every_truncated_array_is_refused(tmp_path, chunk_bytes):
    content = '[{"a": [1]}, {"a": "]"}, [2], 34]'
    for length in range(1, len(content)):
        with pytest.raises(FatalError, match="invalid JSON"):
            read_records("json", save_file(tmp_path, content[:length]))


def test_record_longer_than_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(json_reader, "MAX_RECORD_BYTES", 200_000)
    with pytest.raises(FatalError, match="longer than the limit"):
        read_records("json", save_file(tmp_path, json.dumps({"data": [1] * 200_000})))


def test_large_array_is_read_in_flat_memory(tmp_path):
    path = save_file(tmp_path, json.dumps([{"id": 1, "text": "x" * 1000}] * 20_000))
    tracemalloc.start()
    try:
        assert sum(map(len, read_blocks("json", path))) == 20_000
        assert tracemalloc.get_traced_memory()[1] < 12_000_000
    finally:
        tracemalloc.stop()


def test_compressed_document_in_another_encoding_is_read_as_batches(tmp_path):
    path = save_file(tmp_path, gzip.compress(json.dumps(ROWS, ensure_ascii=False).encode("cp1252")), "a.json.gz")
    assert read_batches(zmr.Json(encoding="cp1252"), path) == ROWS
    assert read_records(zmr.Json(errors="replace"), path)[0]["text"] == "\ufffd"


def test_dataset_sources_take_the_options_of_their_formats(tmp_path):
    with zmr.Cluster(slots=1):
        assert zmr.read_json(save_file(tmp_path, b'["\xe9", 1]', "a"), encoding="cp1252").collect() == ["é", 1]
        assert zmr.read_jsonl(save_file(tmp_path, b'"\xff"', "b"), errors="ignore").collect() == [""]
        assert zmr.read_text(save_file(tmp_path, "a\rb\n", "c"), separator="\n").collect() == ["a\rb"]
        assert zmr.read_csv(save_file(tmp_path, 'a;b\n"\\"";NA\n', "d"), escape="\\", null="NA").collect() == [
            {"a": '"', "b": None}
        ]
