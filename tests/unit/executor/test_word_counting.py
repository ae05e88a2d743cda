"""Counting the words of `str.split` in Arrow gives what Python gives."""

import sys
from collections import Counter

import pytest

import zmr
from zmr.executor.word_counting import iter_word_pairs


def list_words(lines):
    return [word for batch in iter_word_pairs(lines, str.split) for word in batch.keys.to_python()]


@pytest.mark.parametrize("code_points", [range(0x1C), range(0x80), range(0xD800), range(0xE000, sys.maxunicode + 1)])
def test_each_character_separates_words_as_in_python(code_points):
    text = "x".join(map(chr, code_points))

    assert list_words([text]) == text.split()


@pytest.mark.parametrize("lines", [[], ["", " "], [" a  b ", "", "\tc\n"], ["a\udc80 b"], ["\u3000a\u00a0b\u2003"]])
def test_padding_and_surrogates_do_not_change_the_words(lines):
    assert list_words(lines) == " ".join(lines).split()


def test_word_count_matches_a_counter_across_batches():
    lines = [f"A{index % 977} b{index % 13} É" for index in range(40_000)]

    counts = zmr.from_items(lines).map(str.lower).flat_map(str.split).count_by_value().collect(sequential=True)

    assert sorted(counts) == sorted(Counter(" ".join(lines).lower().split()).items())


def test_record_that_is_not_text_is_named_with_the_operator():
    with pytest.raises(zmr.JobFailed, match=r"record 2.*flat_map\(split\) at test_word_counting.py.* record 7"):
        zmr.from_items(["a", 7]).flat_map(str.split).count_by_value().collect(sequential=True)
