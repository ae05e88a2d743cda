"""CSV files as people and spreadsheets save them give the records of the clean file, or an error with the cause."""

import gzip
import random

import pytest

import zmr
from tests.support.format_harness import read_batches, read_records, read_records_and_errors, save_file, write_part
from zmr.errors import FatalError, UsageError
from zmr.formats.csv import dialect

PEOPLE = [{"name": "Ann", "city": "Paris, FR", "age": "31"}, {"name": "Bob", "city": "Rome", "age": "4"}]
BODY = 'name,city,age\nAnn,"Paris, FR",31\nBob,Rome,4\n'


def assert_records(tmp_path, reader, content, expected):
    """Assert that every way to read `content` yields `expected`."""
    path = save_file(tmp_path, content)
    for split_size in (None, 1, 7):
        assert read_records(reader, path, split_size) == expected
    assert read_records(reader, save_file(tmp_path, gzip.compress(path.read_bytes()), "input.gz")) == expected
    if expected and isinstance(expected[0], dict):
        assert read_batches(reader, path) == expected


@pytest.mark.parametrize(
    "content",
    [
        "name;city;age\nAnn;Paris, FR;31\nBob;Rome;4\n",
        '"name";"city";"age"\r\n"Ann";"Paris, FR";"31"\r\n"Bob";"Rome";"4"',
        "name\tcity\tage\nAnn\tParis, FR\t31\nBob\tRome\t4\n",
        "name|city|age\nAnn|Paris, FR|31\nBob|Rome|4\n",
        "\ufeffsep=;\r\nname;city;age\r\nAnn;Paris, FR;31\r\nBob;Rome;4\r\n",
        '"sep=^"\nname^city^age\nAnn^Paris, FR^31\nBob^Rome^4\n',
        "sep=,\n" + BODY,
        'name, city, age\nAnn, "Paris, FR", 31\nBob, Rome, 4\n',
        'name , city        , age\nAnn  , "Paris, FR" ,  31\nBob  , Rome        ,   4\n',
        "name; city; age\nAnn; Paris, FR; 31\nBob; Rome; 4\n",
        'name ,city ,age \nAnn,"Paris, FR",31\nBob,Rome,4\n',
        BODY.replace("\n", ",\n"),
        BODY.replace("\n", ",,,\n"),
        BODY.replace("\n", ",\n", 1),
        'name,city,age\nAnn,"Paris, FR",31,\nBob,Rome,4,\n',
        'name,city,,age\nAnn,"Paris, FR",,31\nBob,Rome,,4\n',
        BODY + ",,\n,,\n",
        BODY.replace("Bob", ',,\n"","",""\n,\nBob').replace("\n", "\r\n"),
        "\ufeff" + BODY.replace("Bob", ",,\nBob"),
        "People,,\n" + BODY.replace("Bob", ",,\nBob"),
        BODY.replace("Bob", ",\nBob"),
        BODY.replace("\n", "\r\r\n"),
        ",,\n" + BODY,
        "People\n" + BODY,
        "People\n\n" + BODY,
        "People,,\n,,\n" + BODY,
        '"People, 2024",,\n' + BODY,
        "People, by city\n\n" + BODY,
        '"Best" people\n' + BODY,
        "# Exported: 2024-05-01\n# Source: a, b\n" + BODY,
        "Report,,\nExported,2024-05-01,\nUser,Eve,\n,,\n" + BODY,
        "Exported,2024-05-01\nUser,Eve\nRows,2\nUnit,none\n\n" + BODY,
        ',People,,\n,,,\n,name,city,age\n,Ann,"Paris, FR",31\n,Bob,Rome,4\n',
        "People, 2024\nname;city;age;\nAnn;Paris, FR;31;\nBob;Rome;4;\n;;;\n",
        "name\tcity\tage\r\nAnn\tParis, FR\t31\r\nBob\tRome\t4\r\n".encode("utf-16"),
    ],
)
def test_layout_is_detected(tmp_path, content):
    assert_records(tmp_path, "csv", content, PEOPLE)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a;b\nx;1,5\ny;2,5\n", [{"a": "x", "b": "1,5"}, {"a": "y", "b": "2,5"}]),
        ("a;b, EUR\nx;1,5\n", [{"a": "x", "b, EUR": "1,5"}]),
        ("id,tags\n1,a;b;c\n2,d;e;f\n", [{"id": "1", "tags": "a;b;c"}, {"id": "2", "tags": "d;e;f"}]),
        ("tags\na;b\nc;d\n", [{"tags": "a;b"}, {"tags": "c;d"}]),
        ("Sizes\n1;2\n3;4\n", [{"Sizes": "1;2"}, {"Sizes": "3;4"}]),
        ('a,b\n x ," y "\n', [{"a": " x ", "b": " y "}]),
        ('a, b\nx, " y\n, ""z"" "\n', [{"a": "x", "b": ' y\n, "z" '}]),
        ("Sales report,,\na,b,c\nx,y,z\n", [{"a": "x", "b": "y", "c": "z"}]),
        (",a\nr,x\ns,1\n", [{"": "r", "a": "x"}, {"": "s", "a": "1"}]),
        ("a,,c\nx,y,z\n", [{"a": "x", "column1": "y", "c": "z"}]),
        ("Name,,\nAnn,1,2\n", [{"Name": "Ann", "column1": "1", "column2": "2"}]),
        ("a,,c\nx,y,n/a\nu,v,1\n", [{"a": "x", "column1": "y", "c": "n/a"}, {"a": "u", "column1": "v", "c": "1"}]),
        ("a,a,a_1\n1,2,3\n", [{"a": "1", "a_2": "2", "a_1": "3"}]),
        ("country,2019,2020\nFrance,67,68\n", [{"country": "France", "2019": "67", "2020": "68"}]),
        ("Population\ncountry;2019;2020\nFrance;67;68\n", [{"country": "France", "2019": "67", "2020": "68"}]),
        ("c,2020-01-01,2020-01-02\nx,1,2\n", [{"c": "x", "2020-01-01": "1", "2020-01-02": "2"}]),
        ("0,1\n0.5,0.25\n", [{"0": "0.5", "1": "0.25"}]),
        ("Who,,Size,\na,b,x,y\nu,v,1,2\n", [{"a": "u", "b": "v", "x": "1", "y": "2"}]),
        ("#id,a,\nx,y,z\n", [{"#id": "x", "a": "y", "column2": "z"}]),
        ("genres\nWar|Drama\nWar|1917\n", [{"genres": "War|Drama"}, {"genres": "War|1917"}]),
        ("Top tags\na;b;c\nc;d;e\n", [{"Top tags": "a;b;c"}, {"Top tags": "c;d;e"}]),
        ("Search path\n/a;/b;/c\n/d;/e;/f\n", [{"Search path": "/a;/b;/c"}, {"Search path": "/d;/e;/f"}]),
        ("Agent\nA (X11; Linux)\nB (Win; NT)\n", [{"Agent": "A (X11; Linux)"}, {"Agent": "B (Win; NT)"}]),
        ("Full name\nc;d;e\n", [{"Full name": "c;d;e"}]),
        ("#tags\na|b\nc|d\n", [{"#tags": "a|b"}, {"#tags": "c|d"}]),
        ("a;b\n", []),
        ("", []),
    ],
)
def test_names_and_values_are_preserved(tmp_path, content, expected):
    assert_records(tmp_path, "csv", content, expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b;c\nx,y;z\n", "separator=',' or separator=';'"),
        ("Name\nDoe, John\nRoe, Jane\n", "may be a title"),
        ("name\nDoe,John\nRoe,Jane\n", "has one column"),
        ("Tags\na;b\nc;d\n", "may be a title"),
        ("Home address\nMain St, Salem, OR\nElm St, Troy, NY\n", "may be a title"),
        ("Ann,2019,2020\nBob,2001,2005\n", "looks like data"),
        ("Ann,2019\nBob,250\n", "looks like data"),
        ("Ann,0,1\nBob,0.5,0.25\n", "looks like data"),
        ("name,score,\nAnn,absent,sick\nBob,3,\nEve,4,\n", "may be a title"),
        ("name,city\nAnn,Paris,FR,x\nBob,Rome,IT,3\nEve,Oslo,NO,4\n", "may be a title"),
        ("Ann;1,5\nBob;2,5\n", "separator=|looks like data"),
        ("0,1,2\n3,4,5\n", "looks like data"),
        ('[{"a": 1, "b": 2}]', "read='json'"),
    ],
)
def test_ambiguous_layout_is_refused_by_every_split(tmp_path, content, message):
    for split_size in (None, 5):
        with pytest.raises(FatalError, match=message):
            read_records("csv", save_file(tmp_path, content), split_size)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Tags\na;b\nc;d\n", [{"Tags": "a;b"}, {"Tags": "c;d"}]),
        (
            "a,,n\nx,y,none yet\nu,v,3\n",
            [{"a": "x", "column1": "y", "n": "none yet"}, {"a": "u", "column1": "v", "n": "3"}],
        ),
    ],
)
def test_explicit_header_selects_an_ambiguous_first_row(tmp_path, content, expected):
    assert_records(tmp_path, zmr.Csv(header=True), content, expected)


def test_null_row_of_a_data_frame_is_a_record(tmp_path):
    rows = [{"a": None, "b": None}, {"a": 1, "b": 2}]
    reader = zmr.Csv(types={"a": int, "b": int})
    assert_records(tmp_path, reader, "a,b\n,\n1,2\n,\n1,2\n,\n,\n", 2 * rows)
    assert read_records(reader, save_file(tmp_path, "a,b\n1,2\n,\n", "part-00000-c000.csv")) == rows[::-1]


def test_padding_that_is_longer_than_a_chunk_is_skipped(tmp_path):
    path = save_file(tmp_path, "a,b\n" + ",\n" * 9000 + "1,2\n" + ",\n" * 9000)
    for split_size in (None, 5000):
        assert read_records("csv", path, split_size) == [{"a": "", "b": ""}] * 9000 + [{"a": "1", "b": "2"}]


@pytest.mark.parametrize(("empty_rows", "counts"), [(None, [1, 2]), ("skip", []), ("keep", [])])
def test_report_counts_rows_of_only_separators(embedded_cluster, tmp_path, empty_rows, counts):
    job = zmr.Job(read=zmr.Csv(empty_rows=empty_rows), map=lambda row: [row], reducers=0)
    report = embedded_cluster.run(job, input=save_file(tmp_path, "a,b\n,\n1,2\n,\n,\n"), output=tmp_path / "output")
    assert [count for name, count in sorted(report.counters.items()) if name.endswith("_empty_rows")] == counts
    assert sum("empty_rows=" in hint for hint in report.hints) == len(counts)


def test_space_in_one_row_is_data_without_a_header(tmp_path):
    assert_records(tmp_path, zmr.Csv(header=False), "1, x\n2,y \n", [("1", " x"), ("2", "y ")])


def test_header_without_a_name_for_row_names_is_not_skipped(tmp_path):
    records, messages = read_records_and_errors("csv", save_file(tmp_path, "a,b\nr,x,y\ns,1,2\nt,3,4\n"))
    assert (len(records), len(messages)) == (0, 3)


def test_layout_is_detected_without_a_header(tmp_path):
    assert_records(tmp_path, zmr.Csv(header=False), "x;1\ny;2,5\n", [("x", "1"), ("y", "2,5")])
    assert_records(tmp_path, zmr.Csv(header=False), "1,a|b\n2,c|d\n", [("1", "a|b"), ("2", "c|d")])
    for content in ("x|1|\n", "Title\nA;B\nx;1\n", "x, 1\n"):
        assert_records(tmp_path, zmr.Csv(names=["a", "b"], types={"b": int}), content, [{"a": "x", "b": 1}])


def test_other_separators_in_one_column_are_data(tmp_path):
    values = ["Doe, John", "Roe, 12", "Poe, 13"]
    content = "".join(f"{value}\n" for value in values)
    assert_records(tmp_path, "tsv", f"Full name\n{content}", [{"Full name": value} for value in values])
    assert_records(tmp_path, zmr.Tsv(header=False), content, [(value,) for value in values])
    values = ["a;b", "c", "d;1", "e;2"]
    assert_records(tmp_path, "csv", "\n".join(["Note", *values]), [{"Note": value} for value in values])


def test_detected_layout_applies_after_the_sample(tmp_path):
    path = save_file(tmp_path, "Title\n\na; b;\n" + 'x; "1;\n2";\n' * 20_000 + "y; 3; note\n")
    expected = [{"a": "x", "b": "1;\n2"}] * 20_000 + [{"a": "y", "b": "3", "column2": "note"}]
    for split_size in (None, 50_000):
        assert read_records("csv", path, split_size) == expected


SPARK_CSV = 'id,a,b\n1,"a 27\\" screen",""\n2,C:\\dir\\,\n3,"C:\\\\a,b\\\\","x\ny"\n4,"\\"q\\"\n","\\\\\\""\n'
SPARK_ROWS = [
    {"id": "1", "a": 'a 27" screen', "b": ""},
    {"id": "2", "a": "C:\\dir\\", "b": None},
    {"id": "3", "a": "C:\\a,b\\", "b": "x\ny"},
    {"id": "4", "a": '"q"\n', "b": '\\"'},
]


def test_spark_dialect_is_read_and_written(tmp_path):
    dialect = zmr.Csv(escape="\\", null="")
    assert_records(tmp_path, dialect, SPARK_CSV, SPARK_ROWS)
    assert write_part(dialect, tmp_path, SPARK_ROWS).read_text() == SPARK_CSV


@pytest.mark.parametrize("row", ['1,"a 27\\" screen"', '1,"\\""', '1,"a\\",b"'])
def test_error_for_an_escaped_quote_names_the_option(tmp_path, row):
    records, [message] = read_records_and_errors("csv", save_file(tmp_path, f"id,a\n{row}\n"))
    assert not records and "escape='\\\\'" in message


def test_null_text_is_none_in_any_column(tmp_path):
    content, types = "a\tn\n\\N\t1\nx\t\\N\n\\N\t\\N\n\tNA\n", {"n": int}
    expected = [{"a": None, "n": 1}, {"a": "x", "n": None}, {"a": None, "n": None}, {"a": "", "n": None}]
    assert_records(tmp_path, zmr.Tsv(null=["\\N", "NA"], types=types), content, expected)
    _, messages = read_records_and_errors(zmr.Tsv(types=types), save_file(tmp_path, content))
    assert "line 3" in messages[0] and "null='\\\\N'" in messages[0]


@pytest.mark.parametrize(
    ("writer", "rows"),
    [
        (zmr.Csv(null="\\N", escape="\\"), [{"a": None, "b": '\\"'}, {"a": "", "b": None}]),
        (zmr.Csv(null=""), [(None,), ("",), (None,)]),
        (zmr.Csv(), [{"Title": "a", "": "b"}, {"Title": "", "": ""}]),
        (zmr.Csv(), [{"sep=;": "x"}]),
        (zmr.Csv(), [{"": "x"}]),
        (zmr.Csv(), [{"a;b": "1;2", " c": " 3"}]),
        (zmr.Csv(), [("sep=;",), ("a;b",)]),
    ],
)
def test_output_of_a_job_is_read_without_detection(embedded_cluster, tmp_path, writer, rows):
    job = zmr.Job(map=lambda _: rows, reducers=0, write=writer)
    embedded_cluster.run(job, input=save_file(tmp_path, "x\n"), output=tmp_path / "output")
    assert list(zmr.read(tmp_path / "output")) == rows
    assert read_records("csv", tmp_path / "output" / "part-00000.csv") == rows


def test_text_that_equals_the_null_text_is_not_written(tmp_path):
    with pytest.raises(FatalError, match="would be read as None"):
        write_part(zmr.Csv(null="NA"), tmp_path, [{"country": "NA"}])


@pytest.mark.parametrize(
    "options",
    [{"escape": '"'}, {"escape": "\\", "quote": None}, {"null": 0}, {"decimal": ";"}, {"date_format": "dd/mm"}],
)
def test_invalid_dialect_option_is_rejected(options):
    with pytest.raises(UsageError):
        zmr.Csv(**options)


@pytest.mark.parametrize("is_padded", [False, True])
def test_long_chunk_is_standardized_like_a_short_one(monkeypatch, is_padded):
    rng, syntax = random.Random(0), dialect.Dialect(",", '"', "\\", is_padded)
    tokens = [b'"', b",", b" ", b"\\", b"a", b"\n", b"\0", b'\\"', b',"a",', b'", "', b'"\\\\"']
    chunks = [b"".join(rng.choices(tokens, k=rng.randint(1, 8))) for _ in range(1000)]
    expected = list(map(syntax.standardize_rows, chunks))
    monkeypatch.setattr(dialect, "_MIN_VECTORIZED_BYTES", 0)
    assert list(map(syntax.standardize_rows, chunks)) == expected
