"""Fuzz target for what a worker reads from disk and peers: region files, fetch messages, code packages and key files.

Each reader must return the original data or raise its documented exception.
"""

import contextlib
import os
import tempfile
from functools import cache
from itertools import chain, repeat
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
from msgspec.msgpack import decode, encode

from tests.fuzz.mutation import DataProvider, mutate_bytes, mutate_message
from zmr.code_package import extraction
from zmr.errors import CorruptMapOutputError, UsageError
from zmr.mapoutput import region_file, segments
from zmr.model.jobs import CodePackage
from zmr.model.tasks import MapResult, RegionLocation
from zmr.protocol.keys import read_key, write_keys
from zmr.protocol.shuffle_messages import FetchRequest, FetchResponse
from zmr.shuffle.region_reader import read_regions
from zmr.worker import shuffle_client, shuffle_server
from zmr.worker.fetch_scheduler import PendingFetch

REGIONS = [[b"first", b"second" * 9], [], [b"third"]]
MAP_RESULT = MapResult(digest=7, region_sizes=b"\1\0\1", counters={"lines": 3})
_MAP_INDEXES = np.array([0, 0], "<u4").tobytes()
_MAP_DIGESTS = np.array([7, 7], "<u8").tobytes()
FETCH_REQUEST = FetchRequest(1, "ab", [0, 2], _MAP_INDEXES, _MAP_DIGESTS, 0, 1000)
_TOML_TOKENS = [b"[", b'"', b"\n", b"=", b"{", b"\\u0000", b"[[a]]\n"]


def fuzz_input(data):
    """Fuzz the reader that the first byte of `data` selects."""
    provider = DataProvider(data)
    targets = [
        _fuzz_region_file,
        _fuzz_fetched_data_file,
        _fuzz_fetch_request,
        _fuzz_fetch_response,
        _fuzz_code_package,
        _fuzz_key_file,
    ]
    with tempfile.TemporaryDirectory() as directory:
        provider.choose_item(targets)(Path(directory), provider)


def _fuzz_region_file(directory, provider):
    path = _write_map_output(directory)
    path.write_bytes(mutate_bytes(path.read_bytes(), provider))
    _check_regions(path, range(len(REGIONS)))
    with contextlib.suppress(region_file.CorruptBlockError):
        assert region_file.read_trailer(str(path), len(REGIONS)) == MAP_RESULT
    (directory / "fetched").write_bytes(_serve_fetch(directory, FETCH_REQUEST).data)
    _check_regions(directory / "fetched", FETCH_REQUEST.partitions, segment_count=2)


def _fuzz_fetched_data_file(directory, provider):
    """Use enough segments to reach the bulk read path."""
    _write_map_output(directory)
    request = FetchRequest(1, "ab", [2], _MAP_INDEXES * 10, _MAP_DIGESTS * 10, 0, 9999)
    (directory / "fetched").write_bytes(mutate_bytes(_serve_fetch(directory, request).data, provider))
    _check_regions(directory / "fetched", request.partitions, segment_count=20)


def _fuzz_fetch_request(directory, provider):
    _write_map_output(directory)
    if request := shuffle_server.parse_fetch_request(mutate_message(encode(FETCH_REQUEST), provider)):
        response = _serve_fetch(directory, request)
        assert len(response.data) <= request.credit_bytes
        encode(response)


def _fuzz_fetch_response(directory, provider):
    _write_map_output(directory)
    payload = mutate_message(encode(_serve_fetch(directory, FETCH_REQUEST)), provider)
    fetch = PendingFetch(0, "", np.zeros(2, "<u4"), np.ones(2, np.uint16), np.full(2, 7, "<u8"))
    with contextlib.suppress(msgspec.DecodeError, shuffle_client.FetchError):
        response = shuffle_client.validate_response(decode(payload, type=FetchResponse), fetch)
        assert 1 <= len(response.segment_sizes) <= 2
        assert len(response.data) <= np.array(response.segment_sizes, np.int64).sum()
        (directory / "fetched").write_bytes(response.data)
        _check_regions(directory / "fetched", FETCH_REQUEST.partitions, segment_count=2)


def _fuzz_code_package(directory, provider):
    modules, links, files = {"job.py": b"1", "lib/more.py": b"2"}, {"lib/data": "nowhere"}, {"aa/bb/cc": b"3"}
    package = CodePackage(file="job.py", modules=modules, linked_files=links, module_origins=links, files=files)
    payload = provider.choose_item([mutate_message, mutate_bytes])(encode(package), provider)
    job_directory = directory / "a" / "b" / "job"
    with contextlib.suppress(UsageError, OSError):
        extraction.extract_package(payload, job_directory)
        extraction.load_extracted_package(job_directory)
    # `rglob` would stat each symlink's target, which can be an arbitrary string.
    for parent, directory_names, file_names in os.walk(directory):
        for name in directory_names + file_names:
            path = Path(parent, name)
            assert path.is_relative_to(job_directory) or job_directory.is_relative_to(path)


def _fuzz_key_file(directory, provider):
    content, key = _generate_key_file()
    (directory / "key").write_bytes(mutate_bytes(content, provider, _TOML_TOKENS))
    with contextlib.suppress(UsageError):
        assert read_key(directory / "key", "worker").public.worker == key.public.worker


@cache
def _generate_key_file():
    with tempfile.TemporaryDirectory() as directory:
        path = write_keys(Path(directory))[1]
        return path.read_bytes(), read_key(path, "worker")


def _write_map_output(directory):
    regions = [b"".join(region_file.frame_blocks(payloads, repeat(seed))) for seed, payloads in enumerate(REGIONS)]
    path = directory / "ab-0-7"
    index = region_file.pack_index(np.array([len(region) for region in regions]))
    path.write_bytes(b"".join([index, *regions, region_file.pack_trailer(MAP_RESULT)]))
    return path


def _serve_fetch(directory, request):
    def get_map_output_path(stage_fingerprint, map_index, digest):
        return f"{directory}/{stage_fingerprint}-{map_index}-{digest}"

    return shuffle_server.build_fetch_response(SimpleNamespace(get_map_output_path=get_map_output_path), request)


def _check_regions(path, partitions, segment_count=1):
    base_offsets = segments.compute_base_offsets(0, segment_count)
    locations = b"".join(segments.SEGMENT_LOCATION.pack(0, offset, segment_count) for offset in base_offsets)
    for entry_index, partition in enumerate(partitions):
        with contextlib.suppress(CorruptMapOutputError):
            regions = read_regions([RegionLocation(0, str(path), locations, entry_index)], partition)
            assert list(chain.from_iterable(regions)) == REGIONS[partition] * segment_count
