"""Find pairs of near-duplicate documents, with MinHash and locality-sensitive hashing.

zmr submit zmr.examples.near_duplicates --param threshold=0.8 --input documents/ --output pairs/

A document is a line such as {"id": "a17", "text": "..."}. The fraction of equal hashes in two signatures estimates
the Jaccard similarity of the documents' shingles. Only documents that have an identical band of hashes are compared.
"""

import re
import zlib
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

import numpy as np

import zmr

WORDS_PER_SHINGLE = 3
BAND_COUNT, HASHES_PER_BAND = 32, 4
MULTIPLIERS, OFFSETS = np.random.default_rng(0).integers(2**64, size=(2, BAND_COUNT * HASHES_PER_BAND), dtype=np.uint64)

type BandKey = tuple[int, bytes]
"""A band's index and its hashes."""
type Candidate = tuple[Any, bytes]
"""A document's id and its signature."""


def compute_signature(words: list[str]) -> np.ndarray:
    """Return the MinHash signature of the shingles of `words`."""
    offsets = range(max(len(words) - WORDS_PER_SHINGLE, 0) + 1)
    shingles = [zlib.crc32(" ".join(words[offset : offset + WORDS_PER_SHINGLE]).encode()) for offset in offsets]
    hashes = (np.array(shingles, np.uint64)[:, None] * MULTIPLIERS + OFFSETS) >> 32
    return np.asarray(hashes.min(axis=0), np.uint32)


def emit_bands(document: dict[str, Any]) -> Iterator[tuple[BandKey, Candidate]]:
    """Yield the document's id and signature under each band of the signature."""
    if words := re.findall(r"\w+", document["text"].casefold()):
        signature = compute_signature(words)
        for band_index, band in enumerate(signature.reshape(BAND_COUNT, HASHES_PER_BAND)):
            yield (band_index, band.tobytes()), (document["id"], signature.tobytes())


def job(threshold: float = 0.8) -> zmr.Job:
    """Return a job that outputs each pair of documents whose estimated similarity is at least `threshold`."""

    def compare_candidates(band: BandKey, candidates: Sequence[Candidate]) -> Iterator[tuple[tuple[Any, Any], float]]:
        for (left_id, left_signature), (right_id, right_signature) in combinations(candidates, 2):
            is_equal = np.frombuffer(left_signature, np.uint32) == np.frombuffer(right_signature, np.uint32)
            if (similarity := float(is_equal.mean())) >= threshold:
                yield (left_id, right_id), similarity

    # The first stage yields a pair once for each common band, and the second stage deduplicates the pairs.
    return zmr.Job(read="jsonl", map=emit_bands, sort_values=True, reduce=compare_candidates).then(combine=max)
