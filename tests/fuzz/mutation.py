"""Mutation of byte strings and msgpack messages, with every choice derived from the fuzzer's input."""

import msgspec

_INTEGERS = [0, 1, -1, 2, 3, 7, 255, 2**31, 2**32, 2**63 - 1, 2**63, 2**64 - 1, -(2**63)]
_FLOATS = [0.0, -1.0, 1e-300, 1e308, float("inf"), float("nan")]
_STRINGS = [
    *["", ".", "..", "../../up", "/dev/null/x", "a/b"],
    *["\0", "\x1b[2J", "é" * 300, "map", "reduce", "plan", "00ff"],
]
_VALUES_OF_EACH_TYPE = [None, True, 0, 0.5, "", b"", [], {}]


class DataProvider:
    """Derives choices from `data`. After `data` is exhausted, every integer is zero."""

    def __init__(self, data):
        self._data = data
        self._offset = 0

    def consume_bytes(self, count):
        """Return up to `count` bytes."""
        self._offset += count
        return self._data[self._offset - count : self._offset]

    def consume_int(self, limit):
        """Return an integer in [0, limit)."""
        return int.from_bytes(self.consume_bytes(1 if limit <= 256 else 2)) % limit

    def choose_item(self, items):
        """Return one of `items`."""
        return items[self.consume_int(len(items))]


def mutate_bytes(data, provider, tokens=()):
    """Return `data` after up to four overwrites, insertions or deletions. `tokens` are the format's syntax."""
    data = bytearray(data)
    for _ in range(provider.consume_int(5)):
        offset, length = provider.consume_int(len(data) + 1), 1 + provider.consume_int(8)
        match provider.consume_int(5):
            case 0:
                data[offset : offset + length] = provider.consume_bytes(length).ljust(length, b"\0")
            case 1:
                data[offset:offset] = provider.choose_item(tokens) if tokens else provider.consume_bytes(length)
            case 2:
                del data[offset : offset + length]
            case 3:
                word_offset = offset - offset % 8
                data[word_offset : word_offset + 8] = (provider.choose_item(_INTEGERS) % 2**64).to_bytes(8, "little")
            case 4:
                del data[offset:]
    return bytes(data)


def mutate_message(payload, provider, corpus=()):
    """Replace one or two values in `payload`, usually with the same type, or splice in values from `corpus`."""
    root = [msgspec.msgpack.decode(payload)]
    for _ in range(1 + provider.consume_int(2)):
        container, key = provider.choose_item(list(_iter_nodes(root)))
        if corpus and provider.consume_int(5) == 4:
            source_root = [msgspec.msgpack.decode(provider.choose_item(corpus))]
            values = [source[source_key] for source, source_key in _iter_nodes(source_root)]
            same_type_values = [value for value in values if type(value) is type(container[key])]
            container[key] = provider.choose_item(same_type_values or values)
        else:
            container[key] = _mutate_value(container[key], provider)
    return msgspec.msgpack.encode(root[0])


def _iter_nodes(container):
    """Yield the (container, key) of each nested value, in pre-order."""
    for key, value in list(container.items() if isinstance(container, dict) else enumerate(container)):
        yield container, key
        if isinstance(value, dict | list):
            yield from _iter_nodes(value)


def _mutate_value(value, provider):
    should_preserve_type = provider.consume_int(16) < 15
    match value if should_preserve_type else None:
        case bool():
            return not value
        case int():
            return provider.choose_item(_INTEGERS)
        case float():
            return provider.choose_item(_FLOATS)
        case str():
            return provider.choose_item(_STRINGS)
        case bytes():
            return mutate_bytes(value, provider)
        case list():
            extended = [*value, provider.choose_item(_INTEGERS)]
            return provider.choose_item([[], value[1:], value[:-1], value[::-1], value + value, extended])
        case dict() if value:
            old_key = provider.choose_item(list(value))
            new_key = provider.choose_item(_INTEGERS if isinstance(old_key, int) else _STRINGS)
            return {key: value[key] for key in value if key != old_key} | {new_key: value[old_key]}
    return provider.choose_item([*_VALUES_OF_EACH_TYPE, *_INTEGERS])
