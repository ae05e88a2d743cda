"""Reading WARC, ARC, WET and WAT files."""

import copy
import datetime
import gzip
import io
import json
import pickle
from compression import zstd

import pytest
from warcio import ArchiveIterator

import zmr
from tests.support.format_harness import read_batches, read_blocks, read_records, read_records_and_errors, save_file
from zmr.errors import FatalError
from zmr.examples.demo_crawl import build_response_record
from zmr.formats import warc

HTML_RESPONSE = build_response_record(
    "http://a.example/", b"one\r\n\r\ntwo", "Content-Type: Text/HTML; charset=latin-1\r\nX: 1\r\nx: 2"
)
GZIP_RESPONSE = build_response_record("http://b.example/", gzip.compress(b"decoded"), "Content-Encoding: gzip")
REQUEST = HTML_RESPONSE.replace(b"WARC-Type: response", b"WARC-Type: request")
CAPTURE_DATE = datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC)


def build_record(record_type, content_type, content, extra_headers=""):
    header = (
        f"WARC/1.0\r\nWARC-Type: {record_type}\r\nWARC-Target-URI: http://a.example/\r\n"
        f"WARC-Date: 2024-01-01T00:00:00Z\r\nWARC-Record-ID: <urn:x:2>\r\nWARC-Refers-To: <urn:x:1>\r\n"
        f"{extra_headers}Content-Type: {content_type}\r\nContent-Length: {len(content)}\r\n\r\n"
    )
    return header.encode() + content + b"\r\n\r\n"


def build_arc(version, urls):
    """Return the records of an ARC file. Each response's body is its URL."""
    extra_fields = " 200 - - 0 a.arc" if version == 2 else ""
    description = f"{version} 0 Test\nURL IP-address Archive-date Content-type Archive-length\n"
    contents = {"filedesc://a.arc": description, "dns:a.example": "20240101000000\na.example. 1 IN A 127.0.0.1"}
    contents |= {url: f"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n{url}" for url in urls}
    return [
        f"{url} 127.0.0.1 20240101000000 text/html{extra_fields} {len(content)}\n{content}\n".encode()
        for url, content in contents.items()
    ]


WARCINFO = build_record("warcinfo", "application/warc-fields", b"isPartOf: test\r\n")
WET_RECORD = build_record("conversion", "text/plain", "naïve\n".encode(), "WARC-Identified-Content-Language: fra\r\n")
WAT_RECORD = build_record("metadata", "application/json", b'{"Envelope": {"Title": "\\ud83d"}}')
RECORDS_BY_FORMAT = {"warc": HTML_RESPONSE, "wet": WET_RECORD, "wat": WAT_RECORD}


def test_responses_of_public_samples_match_warcio(samples):
    paths = sorted((samples / "warc").iterdir())
    assert paths
    for path in paths:
        with path.open("rb") as file:
            expected = [
                (record.rec_headers["WARC-Target-URI"], 200, record.content_stream().read())
                for record in ArchiveIterator(file)
                if record.rec_type == "response"
            ]
        assert expected
        assert [(response.url, response.status, response.body) for response in read_records("warc", path)] == expected


@pytest.mark.parametrize(("name", "compress"), [("a.warc", bytes), ("a.warc.gz", gzip.compress)])
def test_responses_are_decoded_and_have_byte_offsets(tmp_path, name, compress):
    path = save_file(tmp_path, compress(HTML_RESPONSE + REQUEST + GZIP_RESPONSE), name)
    [block] = read_blocks("warc", path)
    html_response, gzip_response = block.to_records()
    assert (html_response.media_type, html_response.charset) == ("text/html", "latin-1")
    assert html_response.headers["x"] == "1, 2"
    assert (gzip_response.body, block.get_position(1).offset) == (b"decoded", len(HTML_RESPONSE + REQUEST))
    assert [row["body"] for row in read_batches("warc", path)] == [html_response.body, gzip_response.body]


@pytest.mark.parametrize("last_record", [HTML_RESPONSE, REQUEST], ids=["response", "request"])
def test_truncation_at_any_offset_in_a_record_is_an_error(tmp_path, last_record):
    for length in range(1, len(last_record)):
        with pytest.raises(FatalError, match="input is truncated"):
            read_records("warc", save_file(tmp_path, GZIP_RESPONSE + last_record[:length]))


def test_truncated_gzip_file_is_an_error(tmp_path):
    with pytest.raises(FatalError, match="truncated"):
        read_records("warc", save_file(tmp_path, gzip.compress(HTML_RESPONSE)[:-6], "a.warc.gz"))


@pytest.mark.parametrize(
    "body", [gzip.compress(b"wrong checksum")[:-8] + bytes(8), gzip.compress(bytes(10**6))], ids=["corrupt", "too long"]
)
def test_undecodable_body_is_a_decode_error(tmp_path, monkeypatch, body):
    monkeypatch.setattr(warc, "MAX_RECORD_BYTES", 10_000)
    path = save_file(
        tmp_path, build_response_record("http://bad.example/", body, "Content-Encoding: gzip") + GZIP_RESPONSE
    )
    [records], [message] = read_records_and_errors("warc", path)
    assert records.body == b"decoded"
    assert message.startswith(f"{path}, byte 0: the response from http://bad.example/")


def test_response_is_a_four_tuple_whose_copies_keep_id_and_date(tmp_path):
    path = save_file(tmp_path, HTML_RESPONSE)
    [response] = read_records("warc", path)
    expected = (next(ArchiveIterator(io.BytesIO(HTML_RESPONSE))).rec_headers["WARC-Record-ID"], CAPTURE_DATE)
    assert len(response) == 4
    copies = [pickle.loads(pickle.dumps(response)), response._replace(body=b""), copy.replace(response, status=1)]
    assert {(record.id, record.date) for record in (response, *copies)} == {expected}
    assert [(row["id"], row["date"]) for row in read_batches("warc", path)] == [expected]


def test_wet_records_have_text_and_headers(tmp_path):
    path = save_file(tmp_path, gzip.compress(WARCINFO) + gzip.compress(WET_RECORD), "a.warc.wet.gz")
    expected = zmr.WetRecord("http://a.example/", "naïve\n", "<urn:x:2>", CAPTURE_DATE, "<urn:x:1>", "fra")
    assert read_records("wet", path) == [expected]
    assert read_batches("wet", path) == [expected._asdict()]


def test_wat_records_have_parsed_metadata(tmp_path):
    path = save_file(tmp_path, WARCINFO + WAT_RECORD)
    metadata = {"Envelope": {"Title": "\ud83d"}}
    assert read_records("wat", path) == [("http://a.example/", metadata, "<urn:x:2>", CAPTURE_DATE, "<urn:x:1>")]
    assert [json.loads(row["metadata"]) for row in read_batches("wat", path)] == [metadata]


def test_invalid_content_is_a_bad_record(tmp_path):
    path = save_file(tmp_path, build_record("conversion", "text/plain", b"a\xff") + WET_RECORD)
    [_], [message] = read_records_and_errors("wet", path)
    assert "zmr.Wet(errors='replace')" in message
    assert read_records(zmr.Wet(errors="replace"), path)[0].text == "a\ufffd"
    path = save_file(tmp_path, build_record("metadata", "application/json", b"{") + WAT_RECORD)
    [_], [message] = read_records_and_errors("wat", path)
    assert "the record for http://a.example/ cannot be decoded" in message


@pytest.mark.parametrize("actual_format", RECORDS_BY_FORMAT)
def test_file_of_another_format_is_an_error_that_names_it(tmp_path, actual_format):
    path = save_file(tmp_path, WARCINFO + RECORDS_BY_FORMAT[actual_format])
    for format_name in RECORDS_BY_FORMAT.keys() - {actual_format}:
        with pytest.raises(FatalError, match=f"use the format '{actual_format}'"):
            read_records(format_name, path)
    assert read_records(actual_format, save_file(tmp_path, WARCINFO)) == []


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("name", "compress"), [("a.arc", bytes), ("a.arc.gz", gzip.compress)])
def test_arc_responses_are_read(tmp_path, version, name, compress):
    urls = ["http://a.example/", "https://a.example/with a space"]
    path = save_file(tmp_path, b"".join(map(compress, build_arc(version, urls))), name)
    actual = [(record.url, record.body.decode(), record.id, record.date) for record in read_records("warc", path)]
    assert actual == [(url, url, None, CAPTURE_DATE) for url in urls]
    if version == 1:
        with path.open("rb") as file:
            assert [record.content_stream().read().decode() for record in ArchiveIterator(file)][2:] == urls


def test_truncated_arc_record_is_an_error(tmp_path):
    *records, last_record = build_arc(1, ["http://a.example/"])
    for length in range(1, len(last_record) - 1):
        with pytest.raises(FatalError, match="input is truncated"):
            read_records("warc", save_file(tmp_path, b"".join(records) + last_record[:length]))


@pytest.mark.parametrize("compress_dictionary", [bytes, zstd.compress])
def test_zstd_dictionary_frame_is_applied(tmp_path, compress_dictionary):
    records = [build_response_record(f"http://a.example/{index}", b"%d" % index) for index in range(200)]
    dictionary = zstd.train_dict(records, 2048)
    content = compress_dictionary(dictionary.dict_content)
    data = b"\x5d\x2a\x4d\x18" + len(content).to_bytes(4, "little") + content
    data += b"".join(zstd.compress(record, zstd_dict=dictionary) for record in records)
    assert [int(record.body) for record in read_records("warc", save_file(tmp_path, data, "a.warc.zst"))] == [
        *range(200)
    ]
    for length in (5, 100, len(data) - 1):
        with pytest.raises(FatalError, match="truncated"):
            read_records("warc", save_file(tmp_path, data[:length], "a.warc.zst"))
