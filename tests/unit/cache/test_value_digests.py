"""A function's digest changes with everything that it can reach, and with nothing else."""

import sys
from types import ModuleType

import pytest

from zmr.cache.value_digests import UserCode


@pytest.fixture
def digest_source(monkeypatch, tmp_path):
    """Returns the digest of `value` in a module that may import a module `helper`."""

    def compute_digest(source, helper_source=""):
        for name, text in (("helper", helper_source), ("digested_job", source)):
            module = ModuleType(name)
            module.__file__ = str(tmp_path / f"{name}.py")
            monkeypatch.setitem(sys.modules, name, module)
            exec(compile(text, module.__file__, "exec"), vars(module))
        return UserCode(str(tmp_path), ()).digest_value(module.value)

    return compute_digest


@pytest.mark.parametrize(
    "source",
    [
        "def value(): return NUMBER",
        "LIMIT = NUMBER\ndef inner(): return LIMIT\ndef value(): return inner() + value()",
        "def value(limit=NUMBER): pass",
        "def value(*, limit=NUMBER): pass",
        "value = (lambda limit: lambda: limit)(NUMBER)",
        "def value(): return value.limit\nvalue.limit = NUMBER",
        "import functools\n@functools.cache\ndef value(): return NUMBER",
        "import functools\nvalue = functools.partial(max, NUMBER)",
        "import contextlib\n@contextlib.contextmanager\ndef value(): yield NUMBER",
        "import functools\nvalue = functools.singledispatch(str)\nvalue.register(int, lambda item: NUMBER)",
        "class Base:\n  @property\n  def limit(self): return NUMBER\nclass Item(Base): pass\nvalue = Item()",
        "class Item:\n  __slots__ = 'size'\n  def get(self): pass\nit = Item()\nit.size = NUMBER\nvalue = it.get",
        "import dataclasses\n@dataclasses.dataclass(frozen=True, slots=True)\nclass value:\n  limit: int = NUMBER",
        "import typing\nclass value(typing.NamedTuple):\n  limit: typing.Literal[NUMBER]",
        "import enum\nclass value(enum.Enum):\n  LIMIT = NUMBER",
        "import re\nvalue = re.compile('NUMBER').match",
        "import numpy\nvalue = numpy.array([0, NUMBER])",
        "import struct\nvalue = struct.Struct('NUMBERs').pack",
        "value = {'a': {NUMBER, 'b'}}.get",
    ],
)
def test_digest_covers_reachable_value_and_ignores_rest_of_file(digest_source, source):
    first, second = (source.replace("NUMBER", number) for number in "12")
    digest = digest_source(first)

    assert digest.opaque_cause == ""
    assert digest_source(f"# A comment.\ndef unrelated(): pass\n{first}") == digest
    assert digest_source(second) != digest


@pytest.mark.parametrize(
    ("source", "uses_whole_module"),
    [
        ("import helper\ndef value(): return helper.USED", False),
        ("from helper import USED\ndef value(): return USED", False),
        ("import helper\ndef value(name): return getattr(helper, name)", True),
        ("def value():\n  import helper\n  return helper.USED", True),
    ],
)
def test_digest_covers_used_attributes_of_helper(digest_source, source, uses_whole_module):
    digest = digest_source(source, "USED, OTHER = 1, 1")

    assert digest_source(source, "USED, OTHER = 2, 1") != digest
    assert (digest_source(source, "USED, OTHER = 1, 2") != digest) == uses_whole_module


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def value(text): return eval(text)", "value looks up names"),
        ("import sys\ndef value(): return sys.modules['helper']", "value looks up names"),
        ("import msgspec\nclass value(msgspec.Struct):\n  limit: int = 1", "the metaclass of value"),
        ("import threading\nvalue = threading.Lock()", "lock cannot be pickled"),
        ("class Item:\n  def __getstate__(self): return {}\nvalue = Item()", "Item.__getstate__ may omit state"),
    ],
)
def test_value_that_cannot_be_inspected_is_opaque(digest_source, source, cause):
    assert cause in digest_source(source).opaque_cause
