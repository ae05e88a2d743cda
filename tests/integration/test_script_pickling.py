"""Language features in a script that submits a job: the tasks must compute_value what the script itself computes."""

import json
import subprocess
import sys
import textwrap

import pytest

import zmr
from tests.support.cluster import write_file

SOURCES = {
    "cache": """
        @functools.cache
        def compute_fibonacci(index):
            return index if index < 2 else compute_fibonacci(index - 1) + compute_fibonacci(index - 2)
        def compute_value(): return compute_fibonacci(60)
    """,
    "lru_cache_method": """
        class Scaler:
            @functools.lru_cache(maxsize=2, typed=True)
            def scale_value(self, value: Missing) -> Missing: return 2 * value
            @functools.cached_property
            def offset(self): return 5
        scaler = Scaler()
        def compute_value(): return scaler.scale_value(2) + scaler.offset, Scaler.scale_value.cache_parameters()
    """,
    "cache_in_module": """
        from cached_helper import triple_value
        def compute_value(): return triple_value(2)
    """,
    "singledispatch": """
        @functools.singledispatch
        def describe_value(value): return "other"
        @describe_value.register
        def _(value: list): return [describe_value(item) for item in value]
        @describe_value.register
        def _(value: int | float): return "number"
        class Printer:
            @functools.singledispatchmethod
            def format_value(self, value): return "other"
            @format_value.register
            def _(self, value: int): return "int"
        def compute_value(): return describe_value([1, "a"]), Printer().format_value(1), Printer().format_value("")
    """,
    "partial": """
        def join_strings(prefix, infix, suffix): return prefix + infix + suffix
        bound = functools.partial(join_strings, functools.Placeholder, "b", suffix="c")
        def compute_value(): return bound("a")
    """,
    "dataclasses": """
        @dataclasses.dataclass(slots=True, frozen=True, order=True)
        class Point:
            x: int
            owner: Missing | None = None
            tags: list[Missing] = dataclasses.field(default_factory=list)
        origin = Point(0)
        def compute_value(): return dataclasses.asdict(dataclasses.replace(origin, x=2)), origin < Point(1)
    """,
    "class_annotations": """
        class Plain:
            x: int
        class Row(typing.NamedTuple):
            x: int
            y: Missing = None
        class Record(typing.TypedDict):
            x: int
            y: Missing
        def compute_value():
            return typing.get_type_hints(Plain), Row(1), Record(x=1), sorted(Record.__required_keys__)
    """,
    "enums": """
        class Planet(enum.Enum):
            EARTH = (5.9, 6.3)
            TERRA = (5.9, 6.3)
            def __init__(self, mass, radius): self.mass = mass
        class Access(enum.Flag):
            NONE = 0
            READ = 1
            WRITE = 2
            ALL = 3
        class Color(enum.StrEnum):
            RED = enum.auto()
        def compute_value():
            return Planet.TERRA.mass, Planet["TERRA"], Access.ALL, Access.NONE, ~Access.READ, Color("red")
    """,
    "generics": """
        type Tree[T] = T | list[Tree[T]]
        type Unknown = list[Missing]
        UserId = typing.NewType("UserId", int)
        class Box[T: Missing, *Ts, **P]:
            def __init__(self, item: T): self.item = item
        def get_first[T, **P](items: Tree[T], other: Unknown, call: typing.Callable[P, T] = None) -> T: return items[0]
        def compute_value(): return get_first([Box(UserId(1))], None).item, Tree.__name__
    """,
    "function_annotations": """
        def compute_value(value: Missing.Type[int] = 1) -> list[Missing]: return value
    """,
    "nested_class_body": """
        LIMIT = 3
        def compute_value():
            class Settings:
                limit = LIMIT
            return Settings.limit
    """,
    "wraps_of_importable_function": """
        import cached_helper
        @functools.wraps(cached_helper.halve_value)
        def halve_value(value):
            import late_helper
            return late_helper.VALUE
        def compute_value(): return halve_value(2)
    """,
}
if sys.version_info >= (3, 15):
    SOURCES["lazy_import"] = """
        lazy import colorsys
        lazy import xml.dom.minidom
        lazy import lazy_helper
        lazy from fractions import Fraction
        def compute_value():
            document = xml.dom.minidom.parseString("<a/>")
            return colorsys.ONE_THIRD, document.toxml(), Fraction(1, 2), lazy_helper.get_value()
    """

HEADER = """
import dataclasses, enum, functools, typing, zmr
if typing.TYPE_CHECKING:
    from nowhere import Missing
"""
DRIVER = """
import json, pathlib, sys, zmr

results = {}
with zmr.Cluster(slots=1) as cluster:
    for name in sys.argv[1:]:
        try:
            exec(compile(pathlib.Path(f"code/{name}.txt").read_text(), name, "exec"), globals())
            cluster.run(zmr.Job(map=lambda _: [repr(compute_value())], reducers=0), input="in", output=name)
            results[name] = [*zmr.read(name), repr(compute_value())]
        except Exception as error:
            results[name] = [repr(error), "no error"]
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def script_results(tmp_path_factory):
    """One script runs every source, as the cells of a notebook, so that only one cluster is started."""
    directory = tmp_path_factory.mktemp("script")
    write_file(directory / "in", "a\n")
    write_file(directory / "code/late_helper.py", "VALUE = 7")
    write_file(directory / "code/lazy_helper.py", "lazy from late_helper import VALUE\ndef get_value(): return VALUE")
    write_file(
        directory / "code/cached_helper.py",
        "import functools\n@functools.cache\ndef triple_value(value): return 3 * value\n"
        "def halve_value(value): return value / 2",
    )
    for name, source in SOURCES.items():
        write_file(directory / f"code/{name}.txt", HEADER + textwrap.dedent(source))
    command = [sys.executable, write_file(directory / "code/script.py", DRIVER), *SOURCES]
    return json.loads(subprocess.run(command, cwd=directory, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("name", SOURCES)
def test_task_computes_the_same_value_as_the_script(script_results, name):
    actual, expected = script_results[name]

    assert actual == expected


@pytest.mark.parametrize("header", ["", "from __future__ import annotations"])
def test_job_function_may_be_annotated_with_type_checking_imports(tmp_path, embedded_cluster, header):
    job = write_file(
        tmp_path / "job.py",
        f"""
        {header}
        import typing, zmr
        if typing.TYPE_CHECKING:
            from nowhere import Missing

        type Count = int

        def job(size: int, count: Count, label: Missing | None, ratio: Missing = 0.5) -> Missing:
            return zmr.Job(map=lambda _: [[size, count, label, ratio]], reducers=0)
        """,
    )
    parameters = ["size=3", "count=4", "label=a", "ratio=2.5"]

    embedded_cluster.run(job, input=write_file(tmp_path / "in", "a\n"), output=tmp_path / "out", param=parameters)

    assert list(zmr.read(tmp_path / "out")) == [[3, 4, "a", 2.5]]


def test_values_of_a_local_class_may_have_type_checking_annotations(tmp_path, embedded_cluster):
    job = write_file(
        tmp_path / "job.py",
        """
        import dataclasses, zmr

        def job():
            @dataclasses.dataclass
            class Point:
                x: Missing
                def get_x(self) -> Missing: return self.x

            return zmr.Job(map=lambda _: [(1, Point(2))], reduce=lambda key, points: [points[0].get_x()])
        """,
    )

    embedded_cluster.run(job, input=write_file(tmp_path / "in", "a\n"), output=tmp_path / "out")

    assert list(zmr.read(tmp_path / "out")) == [2]


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports require Python 3.15")
def test_job_file_may_import_its_modules_lazily(tmp_path, embedded_cluster):
    write_file(tmp_path / "first.py", "lazy from second import VALUE\ndef get_value(): return VALUE")
    write_file(tmp_path / "second.py", "VALUE = 7")
    job = write_file(
        tmp_path / "job.py", "import zmr\nlazy import first\njob = zmr.Job(map=lambda _: [(1, first.get_value())])"
    )

    embedded_cluster.run(job, input=write_file(tmp_path / "in", "a\n"), output=tmp_path / "out")

    assert list(zmr.read(tmp_path / "out")) == [[1, 7]]
