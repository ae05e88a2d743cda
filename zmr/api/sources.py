"""The functions that create a `Dataset` from files or from records in memory."""

import inspect
import os
from annotationlib import Format
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import batched
from typing import Any, Concatenate, cast

import pyarrow as pa

from zmr.api.dataset import Dataset
from zmr.api.origins import check_option_names, create_origin, resolve_path
from zmr.errors import UsageError
from zmr.formats import get_reader
from zmr.formats.csv.format import Csv
from zmr.formats.delta import Delta
from zmr.formats.json.reader import Json
from zmr.formats.jsonl.reader import Jsonl
from zmr.formats.lines import Lines
from zmr.formats.parquet.format import Parquet
from zmr.formats.warc import Response, Warc, Wat, WatRecord, Wet, WetRecord
from zmr.graph.operators import FileSource, InputFormat, ItemSource, Origin
from zmr.graph.pipeline import Node, Read
from zmr.graph.stage import AUTO_FORMAT
from zmr.serialization.item_chunks import ChunkPickler

type Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_CHUNK_RECORDS = 1024
_CHUNK_ROWS = 16_384


def _add_format_options[**Options, Record](
    format_class: Callable[Options, InputFormat],
) -> Callable[[Callable[..., Dataset[Record]]], Callable[Concatenate[Paths, Options], Dataset[Record]]]:
    """Show the fields of `format_class` as the `**options` of a source, to type checkers and in its signature."""

    def decorate_source(
        function: Callable[..., Dataset[Record]],
    ) -> Callable[Concatenate[Paths, Options], Dataset[Record]]:
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
        options = inspect.signature(format_class, annotation_format=Format.FORWARDREF).parameters.values()
        parameters = [signature.parameters["path"], *(option.replace(kind=option.KEYWORD_ONLY) for option in options)]
        function.__dict__["__signature__"] = signature.replace(parameters=parameters)
        return function

    return decorate_source


@_add_format_options(Lines)
def read_text(path: Paths, **options: Any) -> Dataset[str]:
    """Return the lines of a file, directory, glob or list of these, without line terminators.

    Files are read in name order. `options` are those of `zmr.Lines`.
    """
    return _read_format("read_text", path, Lines, options)


@_add_format_options(Jsonl)
def read_jsonl(path: Paths, **options: Any) -> Dataset[Any]:
    """Return the value on each line of JSON Lines files. `options` are those of `zmr.Jsonl`."""
    return _read_format("read_jsonl", path, Jsonl, options)


@_add_format_options(Json)
def read_json(path: Paths, **options: Any) -> Dataset[Any]:
    """Return the elements of JSON arrays, or other files' top-level values. `options` are those of `zmr.Json`."""
    return _read_format("read_json", path, Json, options)


@_add_format_options(Csv)
def read_csv(path: Paths, **options: Any) -> Dataset[Any]:
    """Return the rows of CSV files, as dicts if they have a header. `options` are those of `zmr.Csv`."""
    return _read_format("read_csv", path, Csv, options)


@_add_format_options(Parquet)
def read_parquet(path: Paths, **options: Any) -> Dataset[dict[str, Any]]:
    """Return the rows of Parquet files as dicts. `options` are those of `zmr.Parquet`."""
    return _read_format("read_parquet", path, Parquet, options)


@_add_format_options(Warc)
def read_warc(path: Paths, **options: Any) -> Dataset[Response]:
    """Return the HTTP responses in WARC or ARC files. `options` are those of `zmr.Warc`."""
    return _read_format("read_warc", path, Warc, options)


@_add_format_options(Wet)
def read_wet(path: Paths, **options: Any) -> Dataset[WetRecord]:
    """Return the text of each page in WET files. `options` are those of `zmr.Wet`."""
    return _read_format("read_wet", path, Wet, options)


@_add_format_options(Wat)
def read_wat(path: Paths, **options: Any) -> Dataset[WatRecord]:
    """Return the metadata records in WAT files. `options` are those of `zmr.Wat`."""
    return _read_format("read_wat", path, Wat, options)


@_add_format_options(Delta)
def read_delta(path: Paths, **options: Any) -> Dataset[dict[str, Any]]:
    """Return the rows of a Delta Lake table as dicts. `options` are those of `zmr.Delta`."""
    return _read_format("read_delta", path, Delta, options)


def read_records(path: Paths, reader: InputFormat = AUTO_FORMAT) -> Dataset[Any]:
    """Return the records that `reader` finds in files. It is a format's name, a format or a `zmr.RecordReader`.

    By default, a zmr output is read in its own format, and any other file as lines.
    """
    get_reader(reader)
    return _read_files("read_records", path, reader)


def from_items[Record](items: Iterable[Record]) -> Dataset[Record]:
    """Return a copy of `items`, which is sent to workers with the job's code.

    >>> zmr.from_items(range(3)).collect()
    [0, 1, 2]
    """
    origin = create_origin("from_items")
    if isinstance(items, str | bytes | Mapping | Dataset) or not isinstance(items, Iterable):
        suggestion = ". For a dict's pairs, pass its items()" if isinstance(items, Mapping) else ""
        raise UsageError(
            f"{origin} needs a list or another iterable of records, not a {type(items).__name__}{suggestion}"
        )
    return _read_chunks(origin, map(list, batched(items, _CHUNK_RECORDS, strict=False)))


def from_arrow(table: pa.Table) -> Dataset[dict[str, Any]]:
    """Return the rows of an Arrow table as dicts. Anything that `pyarrow.table` takes works, such as a data frame.

    >>> zmr.from_arrow({"id": [1, 2]}).collect()
    [{'id': 1}, {'id': 2}]
    """
    origin = create_origin("from_arrow")
    try:
        batches = pa.table(table).to_batches(_CHUNK_ROWS)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{origin} needs an Arrow table, not a {type(table).__name__}: {error}") from None
    # The pickle of a slice would contain the entire table.
    return _read_chunks(origin, (pa.concat_batches([batch]) for batch in batches), is_arrow=True)


def _read_format(name: str, paths: Paths, format_class: Any, options: Mapping[str, Any]) -> Dataset[Any]:
    parameters = inspect.signature(format_class, annotation_format=Format.FORWARDREF).parameters
    check_option_names(create_origin(name), options, list(parameters))
    return _read_files(name, paths, format_class(**options))


def _read_files(name: str, paths: Paths, reader: InputFormat) -> Dataset[Any]:
    origin = create_origin(name)
    is_single_path = isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable)
    absolute_paths = tuple(resolve_path(origin, path) for path in ([paths] if is_single_path else cast(Any, paths)))
    if not absolute_paths:
        raise UsageError(f"{origin} got an empty list of paths")
    return Dataset(Node(Read(origin, FileSource(0, reader, absolute_paths))))


def _read_chunks(origin: Origin, chunks: Iterable[Sequence[Any]], *, is_arrow: bool = False) -> Dataset[Any]:
    pickler, pickled_chunks = ChunkPickler(), []
    for chunk in chunks:
        try:
            pickled_chunks.append((len(chunk), pickler.pickle_chunk(chunk)))
        except Exception as error:
            raise UsageError(
                f"a record of {origin} cannot be pickled, so it cannot be sent to workers: {error}"
            ) from None
    return Dataset(Node(Read(origin, ItemSource(tuple(pickled_chunks), tuple(pickler.definitions), is_arrow))))
