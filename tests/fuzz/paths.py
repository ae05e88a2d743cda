"""Fuzz target for the parsers of input names: brace patterns and input lists. Each may raise only `UsageError`."""

import gzip
import io
from contextlib import suppress

from tests.fuzz.mutation import DataProvider, mutate_bytes
from zmr.errors import UsageError
from zmr.planner.brace_expansion import expand_braces
from zmr.storage.input_list import ResolvedInputList, describe_input
from zmr.storage.paths import is_url

_BRACE_TOKENS = [b"{", b"}", b",", b"..", b"{1..3}", b"{a..c}", b"0", b"/"]
_LIST = b"crawl/a.gz\n# comment\n\n./b?key=1\nhttps://host/c\ns3a://bucket/d\n"
_LIST_TOKENS = [b"\n", b"\r", b"../", b"file://", b"://", b"@", b"?", b"~", b"\xff\xfe", b"\xef\xbb\xbf", b"%00", b"\0"]


def fuzz_input(data):
    """Fuzz the parser that the first byte of `data` selects."""
    provider = DataProvider(data)
    with suppress(UsageError):
        provider.choose_item([_fuzz_brace_pattern, _fuzz_input_list])(provider)


def _fuzz_brace_pattern(provider):
    pattern = mutate_bytes(b"day-{01..03}/{a,b{c,d}}.txt", provider, _BRACE_TOKENS).decode("latin-1")
    expansions = expand_braces(pattern)
    assert expansions
    for expansion in expansions[:100]:
        assert expansion.startswith(pattern.partition("{")[0]) and len(expansion) <= len(pattern)


def _fuzz_input_list(provider):
    path = provider.choose_item(["/lists/paths", "https://host/paths?key=sesame"])
    prefix = provider.choose_item(["", "/data", "https://host/data?key=sesame"])
    content = mutate_bytes(_LIST, provider, _LIST_TOKENS)
    if provider.consume_int(2):
        content = mutate_bytes(gzip.compress(content, mtime=0), provider)
    try:
        paths = ResolvedInputList(path, prefix, "/cwd").parse_paths(io.BytesIO(content))
    except UsageError as error:
        assert "sesame" not in str(error)
        return
    for entry in paths:
        assert "\0" not in entry and "sesame" not in describe_input(entry)
        if is_url(path) and not is_url(entry):  # A remote list names no local file outside the prefix.
            assert entry.startswith("/data/") and ".." not in entry.split("/")
