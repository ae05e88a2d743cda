"""Input over HTTPS, against nginx."""

import gzip
import io
import random
from collections import Counter

import pytest
from warcio.warcwriter import WARCWriter

import zmr
from tests.support.cluster import run_zmr
from tests.support.web_servers import Nginx
from zmr.errors import FatalError, ZmrError
from zmr.storage import get_store, retry

pytestmark = pytest.mark.services

DATA = random.Random(0).randbytes(1_000_000)
WORD_COUNT_JOB = """import zmr
job = zmr.Job(read="wet", map=lambda page: [(word, 1) for word in page.text.split()], combine=sum)
"""


@pytest.fixture
def nginx(tmp_path_factory, monkeypatch):
    with Nginx(tmp_path_factory.mktemp("nginx")) as server:
        server.restart_server()
        monkeypatch.setenv("SSL_CERT_FILE", str(server.certificate))
        monkeypatch.setattr(retry, "_INITIAL_DELAY_SECONDS", 0.001)
        yield server


def open_url(url):
    return get_store(url).open_file(url)


def build_wet_file(texts):
    stream = io.BytesIO()
    writer = WARCWriter(stream, gzip=True)
    writer.write_record(writer.create_warcinfo_record("test.warc.wet.gz", {"format": "WARC File Format 1.0"}))
    for index, text in enumerate(texts):
        url, payload = f"https://example.com/{index}", io.BytesIO(text.encode())
        writer.write_record(writer.create_warc_record(url, "conversion", payload, warc_content_type="text/plain"))
    return stream.getvalue()


def test_word_count_over_listed_wet_files_is_exact_when_half_of_requests_fail(nginx, tmp_path):
    generator, expected, paths = random.Random(0), Counter(), []
    for index in range(8):
        texts = [" ".join(f"wört{generator.randrange(3000)}" for _ in range(500)) for _ in range(80)]
        expected.update(" ".join(texts).split())
        paths.append(f"crawl-data/segments/{index % 3}/wet/{index:05}.warc.wet.gz")
        nginx.write_file(paths[-1], build_wet_file(texts))
    nginx.write_file("crawl-data/wet.paths.gz", gzip.compress("".join(f"{path}\n" for path in paths).encode()))
    (tmp_path / "job.py").write_text(WORD_COUNT_JOB)
    input_options = {"input_list": f"{nginx.url}/busy/crawl-data/wet.paths.gz", "input_prefix": f"{nginx.url}/busy/"}

    run_zmr("submit", tmp_path / "job.py", output=tmp_path / "out", slots=2, **input_options)

    assert dict(zmr.read(tmp_path / "out")) == expected
    statuses = Counter(status for status, _, _ in nginx.read_log())
    assert statuses.keys() == {"206", "503"} and statuses["503"] > statuses["206"] / 5


@pytest.mark.parametrize("location", ["plain", "dropping", "no-ranges", "chunked", "moved"])
@pytest.mark.parametrize("size", [0, len(DATA)])
def test_file_is_read_exactly(nginx, location, size):
    nginx.write_file("a b é.bin", DATA[:size])
    nginx.write_file("file", DATA[:size])

    with open_url(f"{nginx.url}/{location}/{'file' if location == 'moved' else 'a b é.bin'}") as stream:
        assert b"".join(iter(lambda: stream.read(10_000), b"")) == DATA[:size]


def test_read_continues_at_same_offset_after_server_is_killed(nginx):
    nginx.write_file("file", DATA[:300_000])

    with open_url(f"{nginx.url}/slow/file") as stream:
        first_bytes = stream.read(70_000)
        nginx.restart_server()
        assert first_bytes + stream.read() == DATA[:300_000]

    start_offsets = [int(byte_range[6:].partition("-")[0]) for _, _, byte_range in nginx.read_log()]
    assert max(start_offsets) > 70_000


def test_file_modified_in_place_during_last_response_is_rejected(nginx):
    nginx.write_file("file", DATA[:60_000])

    with pytest.raises(FatalError, match="has changed"), open_url(f"{nginx.url}/slow/file") as stream:
        stream.read(10)
        nginx.write_file("file", DATA[60_000:120_000], modified_at=1_700_000_001)
        stream.read()


def test_untrusted_certificate_is_rejected(nginx, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")

    with pytest.raises(ZmrError, match="certificate is not valid: self-signed"):
        open_url(f"{nginx.url}/plain/file")


def test_slow_download_does_not_time_out_task(nginx, tmp_path):
    nginx.write_file("lines.txt", b"line\n" * 100_000)

    zmr.run(
        zmr.Job(reducers=0),
        input=f"{nginx.url}/slow/lines.txt",
        output=tmp_path / "out",
        task_timeout=2,
        slots=1,
        split_size="1MB",
    )

    assert list(zmr.read(tmp_path / "out")) == ["line"] * 100_000
