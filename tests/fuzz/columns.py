"""Fuzz target for the block codec and the key codec."""

import contextlib
from random import Random
from unittest import mock

from tests.fuzz.mutation import DataProvider, mutate_bytes, mutate_message
from tests.support import oracle
from zmr.shuffle import block_codec, key_codec, value_column
from zmr.shuffle.pair_batch import PairBatch
from zmr.shuffle.pair_encoder import iter_pair_batches
from zmr.shuffle.sort import sort_pairs


def _decode_pairs(payload):
    batch = PairBatch.from_columns(block_codec.decode_block(payload))
    sort_pairs(batch)
    return list(zip(batch.keys.to_python(), value_column.to_python(batch.values), strict=True))


def fuzz_input(data):
    """Check that a valid block round-trips, and that a mutated block or key never crashes the process."""
    provider = DataProvider(data)
    rng = Random(provider.consume_bytes(4))
    make_key, make_value = oracle.choose_key_factory(rng), rng.choice(oracle.VALUE_FACTORIES)
    pairs = [(make_key(rng), make_value(rng)) for _ in range(1 + provider.consume_int(6))]
    (batch,) = iter_pair_batches(iter(pairs))
    (payload,) = block_codec.encode_blocks(batch.columns)
    assert repr(oracle.group_pairs(_decode_pairs(payload))) == repr(oracle.group_pairs(pairs))

    # Unpickling is disabled, because a mutated pickle could call any function.
    with mock.patch("pickle.loads", side_effect=ValueError):
        with contextlib.suppress(Exception):
            mutator = provider.choose_item([mutate_bytes, mutate_message])
            _decode_pairs(mutator(payload, provider))
        with contextlib.suppress(Exception):
            key_codec.decode_key(mutate_bytes(key_codec.encode_key(pairs[0][0]), provider))
