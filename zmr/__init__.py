"""zmr: MapReduce for Python on asyncio and ZeroMQ."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from zmr.errors import MasterUnreachable, UsageError, ZmrError
from zmr.graph.job import Job
from zmr.task_context import count, position
from zmr.version import VERSION as __version__

if TYPE_CHECKING:
    from zmr.api.cluster import Cluster
    from zmr.api.dataset import Dataset
    from zmr.api.job_handle import JobHandle
    from zmr.api.outputs import read
    from zmr.api.run import evaluate, run
    from zmr.api.sources import (
        from_arrow,
        from_items,
        read_csv,
        read_delta,
        read_json,
        read_jsonl,
        read_parquet,
        read_records,
        read_text,
        read_warc,
        read_wat,
        read_wet,
    )
    from zmr.formats.csv.format import Csv, Tsv
    from zmr.formats.custom import RecordReader, RecordWriter
    from zmr.formats.delta import Delta
    from zmr.formats.files import File, Files
    from zmr.formats.json.reader import Json
    from zmr.formats.jsonl.reader import Jsonl
    from zmr.formats.lines import Lines
    from zmr.formats.native import Zmr
    from zmr.formats.parquet.format import Parquet
    from zmr.formats.warc import Response, Warc, Wat, WatRecord, Wet, WetRecord
    from zmr.graph.pipeline import Sink
    from zmr.report import JobFailed, Report
    from zmr.storage.input_list import InputList

# Imported on first use, so that the daemons and most commands never load pyarrow.
_LAZY_NAMES_BY_MODULE = {
    "zmr.api.cluster": ["Cluster"],
    "zmr.api.job_handle": ["JobHandle"],
    "zmr.api.dataset": ["Dataset"],
    "zmr.api.sources": [
        "from_arrow",
        "from_items",
        "read_csv",
        "read_delta",
        "read_json",
        "read_jsonl",
        "read_parquet",
        "read_records",
        "read_text",
        "read_warc",
        "read_wat",
        "read_wet",
    ],
    "zmr.graph.pipeline": ["Sink"],
    "zmr.api.outputs": ["read"],
    "zmr.api.run": ["evaluate", "run"],
    "zmr.formats.csv.format": ["Csv", "Tsv"],
    "zmr.formats.custom": ["RecordReader", "RecordWriter"],
    "zmr.formats.delta": ["Delta"],
    "zmr.formats.files": ["File", "Files"],
    "zmr.formats.json.reader": ["Json"],
    "zmr.formats.jsonl.reader": ["Jsonl"],
    "zmr.formats.lines": ["Lines"],
    "zmr.formats.native": ["Zmr"],
    "zmr.formats.parquet.format": ["Parquet"],
    "zmr.formats.warc": ["Response", "Warc", "Wat", "WatRecord", "Wet", "WetRecord"],
    "zmr.report": ["JobFailed", "Report"],
    "zmr.storage.input_list": ["InputList"],
}

# Jobs, built-in formats, custom formats and errors.
__all__ = ["Cluster", "InputList", "Job", "Report", "__version__", "count", "evaluate", "position", "read", "run"]
__all__ += ["Dataset", "JobHandle", "Sink", "from_arrow", "from_items"]
__all__ += ["read_csv", "read_json", "read_jsonl", "read_parquet", "read_records", "read_text", "read_warc"]
__all__ += ["Csv", "File", "Files", "Json", "Jsonl", "Lines", "Parquet", "Response", "Tsv", "Warc", "Zmr"]
__all__ += ["Delta", "Wat", "WatRecord", "Wet", "WetRecord", "read_delta", "read_wat", "read_wet"]
__all__ += ["RecordReader", "RecordWriter"]
__all__ += ["JobFailed", "MasterUnreachable", "UsageError", "ZmrError"]


def _import_name(name: str) -> Any:
    for module_name, names in _LAZY_NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(module_name), name)
    raise AttributeError(f"module 'zmr' has no attribute {name!r}")


if not TYPE_CHECKING:  # Otherwise a type checker would accept every misspelled name.
    __getattr__ = _import_name


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
