"""Selects the reader for each type of stage input."""

from zmr.formats import get_reader
from zmr.formats.base import Reader
from zmr.formats.intermediate.format import Intermediate
from zmr.formats.intermediate.items import ItemReader
from zmr.graph.operators import FileSource, ItemSource, Source


def get_source_reader(source: Source) -> Reader:
    """Return the reader for the file ranges of `source`."""
    if isinstance(source, FileSource):
        return get_reader(source.reader)
    return ItemReader(source) if isinstance(source, ItemSource) else Intermediate()
