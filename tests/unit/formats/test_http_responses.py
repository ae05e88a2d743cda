"""HTTP responses in WARC files, compared with those that warcio reads."""

import gzip
import random
import zlib
from collections import defaultdict
from compression import zstd
from html.parser import HTMLParser
from itertools import product
from urllib.parse import urldefrag, urljoin

import brotli
import pytest
from warcio import ArchiveIterator

import zmr
from tests.support.format_harness import read_records, read_records_and_errors, save_file
from zmr.errors import FatalError
from zmr.examples import reverse_links

HTML_BODY = b"<html>\r\n\r\n" + b"".join(b'<a href="/%d">link</a>\n' % index for index in range(300))
BINARY_BODY = b"\x89PNG\r\n\x1a\n" + random.Random(0).randbytes(2000)
CONTENT_ENCODINGS = [
    (None, bytes),
    ("gzip", gzip.compress),
    ("GZIP", gzip.compress),
    ("x-gzip", gzip.compress),
    ("deflate", zlib.compress),
    ("deflate", lambda body: zlib.compress(body, wbits=-zlib.MAX_WBITS)),
    ("gzip", lambda body: gzip.compress(body) + b"\r\n"),
    *[(name, bytes) for name in ("gzip", "deflate", "br", "zstd", "UTF-8", "none", "identity", "")],
]


def encode_chunks(body, extension=b""):
    chunks = [body[start : start + 100] for start in range(0, len(body), 100)]
    return b"".join(b"%X%s\r\n%s\r\n" % (len(chunk), extension, chunk) for chunk in chunks) + b"0\r\n\r\n"


TRANSFER_ENCODINGS = [
    (None, bytes),
    ("chunked", encode_chunks),
    ("chunked", lambda body: encode_chunks(body, b";name=value")),
    ("chunked", lambda body: encode_chunks(body).removesuffix(b"0\r\n\r\n")),
    ("chunked", bytes),
]


def create_message(body, content_encoding=None, transfer_encoding=None, line_end="\r\n"):
    headers = {
        "Content-Type": "text/html",
        "Content-Encoding": content_encoding,
        "Transfer-Encoding": transfer_encoding,
    }
    lines = ["HTTP/1.1 200 OK", *(f"{name}: {value}" for name, value in headers.items() if value is not None), "", ""]
    return line_end.join(lines).encode() + body


def create_record(message, index=0, record_type="response", content_type="application/http", extra_header=""):
    head = (
        f"WARC/1.0\r\nWARC-Type: {record_type}\r\nWARC-Target-URI: http://site.example/page{index}\r\n{extra_header}"
        f"Content-Type: {content_type}\r\nContent-Length: {len(message)}\r\n\r\n"
    )
    return head.encode() + message + b"\r\n\r\n"


def create_crawl(body, line_end):
    records = []
    for (content_name, compress), (transfer_name, encode_transfer) in product(CONTENT_ENCODINGS, TRANSFER_ENCODINGS):
        message = create_message(encode_transfer(compress(body)), content_name, transfer_name, line_end)
        records.append(create_record(message, len(records)))
    return b"".join(records)


def read_with_warcio(path):
    with path.open("rb") as file:
        return [
            (record.rec_headers["WARC-Target-URI"], record.http_headers, record.content_stream().read())
            for record in ArchiveIterator(file)
            if record.rec_type == "response"
        ]


def read_body(tmp_path, message):
    [response] = read_records("warc", save_file(tmp_path, create_record(message)))
    assert response.status == 200
    return response.body


@pytest.mark.parametrize("line_end", ["\r\n", "\n"], ids=["crlf", "lf"])
@pytest.mark.parametrize("body", [HTML_BODY, BINARY_BODY, b"OK", b""], ids=["page", "binary", "short", "empty"])
def test_bodies_equal_those_of_warcio_for_each_encoding(tmp_path, body, line_end):
    path = save_file(tmp_path, create_crawl(body, line_end))

    bodies = [response.body for response in read_records("warc", path)]

    assert bodies == [body] * len(CONTENT_ENCODINGS) * len(TRANSFER_ENCODINGS)
    # warcio loses a plain body that is shorter than the header of its declared compression.
    if len(body) > 10:
        assert bodies == [expected for _, _, expected in read_with_warcio(path)]


@pytest.mark.parametrize("extra_header", ["", "WARC-Truncated: length\r\n"], ids=["unmarked", "marked"])
def test_truncated_bodies_equal_those_of_warcio(tmp_path, extra_header):
    messages = [
        create_message(encode_transfer(compress(HTML_BODY))[:450], content_name, transfer_name)
        for (content_name, compress), (transfer_name, encode_transfer) in product(CONTENT_ENCODINGS, TRANSFER_ENCODINGS)
    ]
    path = save_file(tmp_path, b"".join(create_record(message, extra_header=extra_header) for message in messages))

    bodies = [response.body for response in read_records("warc", path)]

    assert bodies == [expected for _, _, expected in read_with_warcio(path)]
    assert all(body and HTML_BODY.startswith(body) for body in bodies)


@pytest.mark.parametrize(
    ("content_encoding", "transfer_encoding", "body"),
    [
        ("br", None, brotli.compress(HTML_BODY)),
        ("zstd", "Chunked", encode_chunks(zstd.compress(HTML_BODY))),
        ("gzip, br", None, brotli.compress(gzip.compress(HTML_BODY))),
        ("gzip, gzip", None, gzip.compress(HTML_BODY)),
        ("gzip", None, gzip.compress(HTML_BODY[:99]) + gzip.compress(HTML_BODY[99:])),
        (None, "gzip, chunked", encode_chunks(gzip.compress(HTML_BODY))),
        (None, "chunked", encode_chunks(HTML_BODY)[:-2] + b"Expires: never\r\n\r\n"),
    ],
    ids=["br", "zstd", "two encodings", "repeated header", "two members", "gzip transfer", "trailer"],
)
def test_encodings_unsupported_by_warcio_are_decoded(tmp_path, content_encoding, transfer_encoding, body):
    assert read_body(tmp_path, create_message(body, content_encoding, transfer_encoding)) == HTML_BODY


@pytest.mark.parametrize(("name", "compress"), [("br", brotli.compress), ("zstd", zstd.compress)])
def test_body_is_limited_after_decompression(tmp_path, monkeypatch, name, compress):
    body = bytes(3_000_000)
    message = create_message(compress(body), name)
    assert read_body(tmp_path, message) == body

    monkeypatch.setattr("zmr.formats.warc.MAX_RECORD_BYTES", 10_000)
    responses, [error] = read_records_and_errors("warc", save_file(tmp_path, create_record(message)))
    assert responses == [] and "10,000" in error


@pytest.mark.parametrize(
    "interim", [b"HTTP/1.1 100 Continue\r\n\r\n", b"HTTP/1.1 100 Continue\n\nHTTP/1.1 103 Early Hints\nLink: </a>\n\n"]
)
def test_interim_responses_are_skipped(tmp_path, interim):
    assert read_body(tmp_path, interim + create_message(gzip.compress(HTML_BODY), "gzip")) == HTML_BODY


def test_folded_repeated_and_malformed_headers_are_parsed(tmp_path):
    message = b"HTTP/1.0 404\nContent-Type:text/html\r\nX: a\r\n\tb\nno colon\ncontent-type: text/html\r\n\nbody"

    [response] = read_records("warc", save_file(tmp_path, create_record(message)))

    assert (response.status, response.media_type, response.body) == (404, "text/html", b"body")
    assert response.headers == {"content-type": "text/html, text/html", "x": "a b"}


def test_response_record_with_another_content_type_is_read(tmp_path):
    path = save_file(tmp_path, create_record(create_message(HTML_BODY), content_type="text/html"))
    assert [response.body for response in read_records("warc", path)] == [read_with_warcio(path)[0][2]] == [HTML_BODY]


@pytest.mark.parametrize(
    ("record_type", "content_type"), [("conversion", "text/plain"), ("metadata", "application/json")]
)
def test_wet_and_wat_files_are_rejected_under_any_name(tmp_path, record_type, content_type):
    derived = create_record(b"{}", record_type=record_type, content_type=content_type)
    info = create_record(b"software: test", record_type="warcinfo", content_type="application/warc-fields")

    with pytest.raises(FatalError, match=r"is a W[AE]T file"):
        read_records("warc", save_file(tmp_path, info + derived, "crawl.warc"))
    assert read_records("warc", save_file(tmp_path, info)) == []
    path = save_file(tmp_path, info + derived + create_record(create_message(HTML_BODY)))
    assert len(read_records("warc", path)) == 1


class LinkParser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.hrefs = defaultdict(list)

    def handle_starttag(self, tag, attributes):
        if "href" in (values := dict(attributes)):
            self.hrefs[tag].append((values["href"] or "").strip())


def find_expected_links(path):
    sources_by_target = defaultdict(set)
    for url, headers, body in read_with_warcio(path):
        if headers.get_statuscode() == "200" and "html" in headers.get_header("Content-Type", ""):
            parser = LinkParser()
            parser.feed(body.decode())
            base_url = urljoin(url, next(iter(parser.hrefs["base"]), ""))
            for href in parser.hrefs["a"]:
                sources_by_target[urldefrag(urljoin(base_url, href)).url].add(url)
    return {target: sorted(urls) for target, urls in sources_by_target.items() if target.startswith("http")}


def find_links(cluster, path, output_directory):
    cluster.run(reverse_links.job, input=path, output=output_directory)
    return dict(zmr.read(output_directory))


@pytest.mark.parametrize("name", ["example-iana.org-chunked.warc", "example.warc.gz", "whirlwind.warc.gz"])
def test_reverse_links_extracts_links_from_public_samples(embedded_cluster, samples, tmp_path, name):
    path = samples / "warc" / name
    assert find_links(embedded_cluster, path, tmp_path / "links") == find_expected_links(path) != {}


@pytest.mark.parametrize("line_end", ["\r\n", "\n"], ids=["crlf", "lf"])
def test_reverse_links_extracts_links_from_mislabelled_responses(embedded_cluster, tmp_path, line_end):
    path = save_file(tmp_path, create_crawl(HTML_BODY, line_end), "crawl.warc")
    expected = find_expected_links(path)

    assert find_links(embedded_cluster, path, tmp_path / "links") == expected
    assert len(expected["http://site.example/299"]) == len(CONTENT_ENCODINGS) * len(TRANSFER_ENCODINGS)


@pytest.mark.parametrize("encoding", ["gzip", "x-gzip"])
def test_short_binary_body_that_is_not_compressed_is_preserved(tmp_path, encoding):
    assert read_body(tmp_path, create_message(b"\x08\x01\x10\x02", encoding)) == b"\x08\x01\x10\x02"


def test_plain_body_whose_first_line_is_zero_is_not_a_final_chunk(tmp_path):
    assert read_body(tmp_path, create_message(b"0\r\n1\r\n2\r\n", None, "chunked")) == b"0\r\n1\r\n2\r\n"
    assert read_body(tmp_path, create_message(b"0\r\nExpires: 0\r\n\r\n", None, "chunked")) == b""
