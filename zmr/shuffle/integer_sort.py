"""A stable sort of 64-bit integers. It uses NumPy's SIMD sort, which is several times faster than `argsort`."""

import numpy as np

from zmr.shuffle.arrow_buffers import NumpyArray


def sort_by_high_bits(words: NumpyArray) -> tuple[NumpyArray, NumpyArray]:
    """Sort `words` in place, with row indexes as low bits. Return the order, and which rows differ from the next."""
    index_mask = np.uint64((1 << len(words).bit_length()) - 1)
    words &= ~index_mask
    words |= np.arange(len(words), dtype=np.uint64)
    words.sort()
    is_boundary = words[1:] ^ words[:-1] > index_mask
    words &= index_mask
    return words.view(np.int64), is_boundary


def find_group_starts(is_boundary: NumpyArray) -> NumpyArray:
    """Return the index of each group's first row, followed by the row count."""
    return np.flatnonzero(np.concatenate([[True], is_boundary, [True]]))
