"""CSV and TSV files that a lenient parser would misread either yield the correct records or report the cause."""

import pytest

import zmr
from tests.support.format_harness import list_split_sizes, read_blocks, read_records, read_records_and_errors, save_file
from zmr.errors import FatalError

TSV_WITH_LITERAL_QUOTES = 'id\ttext\n1\t"Hello there\n2\tsecond row\n3\the is 6 ft 2"\n4\tlast\n'


def test_literal_quote_in_tsv_does_not_merge_rows(tmp_path):
    path = save_file(tmp_path, TSV_WITH_LITERAL_QUOTES)
    for split_size in list_split_sizes(path):
        records, [message, _, _] = read_records_and_errors("tsv", path, split_size)
        assert records == [{"id": "4", "text": "last"}]
        assert "line 2" in message and "quote=None" in message
    assert len(read_records(zmr.Tsv(quote=None), path)) == 4
    assert len(read_records(zmr.Tsv(quote='"'), path)) == 2


def test_quoted_multiline_field_is_read_from_tsv(tmp_path):
    assert read_records("tsv", save_file(tmp_path, 'id\ttext\n1\t"one\ntwo"\n')) == [{"id": "1", "text": "one\ntwo"}]
    assert read_records(zmr.Tsv(header=False), save_file(tmp_path, '1\t"one\ntwo"\tx\n')) == [("1", "one\ntwo", "x")]


def test_unambiguous_header_may_contain_numbers(tmp_path):
    for reader, header in (("csv", ",0"), ("csv", "region,18-24"), (zmr.Csv(types={"2019": int}), "country,2019")):
        assert len(read_records(reader, save_file(tmp_path, f"{header}\na,1\n"))) == 1


@pytest.mark.parametrize(("byte_order_mark", "line_end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_repeated_header_in_concatenated_files_is_a_decode_error(tmp_path, byte_order_mark, line_end):
    path = save_file(tmp_path, f"id,name\n1,Ada\n{byte_order_mark}id,name{line_end}1,Ada{line_end}")
    for split_size in list_split_sizes(path):
        records, [message] = read_records_and_errors("csv", path, split_size)
        assert records == [{"id": "1", "name": "Ada"}] * 2
        assert "line 3: the header is repeated" in message
    assert len(read_records(zmr.Csv(header=True), path)) == 3


@pytest.mark.parametrize("first_row", ["Ada,250", "2024-05-01,Ada", "Ada,-2.5"])
def test_first_row_with_numbers_or_dates_is_rejected_as_header(tmp_path, first_row):
    path = save_file(tmp_path, f"{first_row}\n{first_row}0\n")
    with pytest.raises(FatalError, match="looks like data"):
        read_records("csv", path)
    assert (len(read_records(zmr.Csv(header=False), path)), len(read_records(zmr.Csv(header=True), path))) == (2, 1)


@pytest.mark.parametrize("writer", [zmr.Tsv(quote=None), zmr.Csv(quote="'"), zmr.Tsv(), zmr.Csv()], ids=repr)
def test_job_output_is_read_with_the_options_of_its_writer(tmp_path, writer):
    texts = ['"hi"', "it's", "b", *(["x\n1\ty"] if writer.quote_character else [])]
    rows = [{"1": "1", "b": text} for text in texts]
    writing_job = zmr.Job(map=lambda _: rows, reducers=0, write=writer)
    zmr.run(writing_job, input=save_file(tmp_path, "x\n"), output=tmp_path / "a", sequential=True)

    reading_job = zmr.Job(read=writer.name, reducers=0)
    zmr.run(reading_job, input=tmp_path / "a", output=tmp_path / "b", sequential=True)

    assert list(zmr.read(tmp_path / "b")) == rows


@pytest.mark.parametrize("last_row", ["9,z", '9,"z"'])
def test_each_line_after_unmatched_quote_is_a_separate_decode_error(tmp_path, last_row):
    path = save_file(tmp_path, f'id,name\n1,a\n2,"b\n3,c\n4,d\n{last_row}\n')
    for split_size in list_split_sizes(path):
        records, messages = read_records_and_errors("csv", path, split_size)
        assert (len(records), len(messages)) == (1, 4)
        assert "line 3" in messages[0] and "4 lines" in messages[0]


def test_json_lines_input_is_rejected(tmp_path):
    with pytest.raises(FatalError, match="looks like JSON"):
        read_records("csv", save_file(tmp_path, '{"a": 1, "b": 2}\n{"a": 3, "b": 4}\n'))


def test_malformed_row_is_reported_as_builtin_value_error(tmp_path):
    [block] = read_blocks("csv", save_file(tmp_path, "a,b\n1,2,3\n"))

    assert type(block.decode_errors[0]) is ValueError
