"""Collects the public names of the installed zmr."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import msgspec

import zmr

SUBCOMMANDS = ["submit", "plan", "cat", "replay", "status", "workers", "logs", "page", "cancel", "keygen"]
DOCUMENTED_ATTRIBUTES = {
    "Cluster": ["run", "close"],
    "Job": ["then"],
    "RecordReader": ["read"],
    "RecordWriter": ["write"],
    "Response": ["media_type", "charset"],
}


def list_api_names():
    for name in zmr.__all__:
        yield f"zmr.{name}"
        member = getattr(zmr, name)
        for attribute in DOCUMENTED_ATTRIBUTES.get(name, ()):
            if hasattr(member, attribute):
                yield f"zmr.{name}.{attribute}"
        if inspect.isfunction(member) or hasattr(member, "__dataclass_fields__") or hasattr(member, "_fields"):
            for parameter in inspect.signature(member).parameters.values():
                if parameter.kind is not parameter.VAR_KEYWORD:
                    yield f"zmr.{name}({parameter.name}=)"
    for example in (Path(zmr.__file__).parent / "examples").glob("[a-z]*.py"):
        yield f"zmr.examples.{example.stem}"


def list_flags():
    """Each flag is also a `ZMR_*` variable and a key of the settings file."""
    environment = os.environ | {"COLUMNS": "500", "NO_COLOR": "1"}
    for program, *subcommand in [["zmr-master"], ["zmr-worker"], *(["zmr", name] for name in SUBCOMMANDS)]:
        command = [Path(sys.executable).parent / program, *subcommand, "--help"]
        help_text = subprocess.check_output(command, env=environment, text=True)
        command_name = " ".join([program, *subcommand])
        yield command_name
        for flags in re.findall(r"^│ [ *]*((?:--?[a-z-]+ )+)", help_text, re.MULTILINE):
            yield from (f"{command_name} {flag}" for flag in flags.split())


def list_report_fields(type_info=None, path="report"):
    match type_info or msgspec.inspect.type_info(zmr.Report):
        case msgspec.inspect.StructType(fields=fields):
            for field in fields:
                yield f"{path}.{field.name} (JSON {field.encode_name})"
                yield from list_report_fields(field.type, f"{path}.{field.name}")
        case msgspec.inspect.ListType(item_type=item_type):
            yield from list_report_fields(item_type, path)
        case msgspec.inspect.UnionType(types=types):
            for member in types:
                yield from list_report_fields(member, path)


def list_events_and_metrics():
    """Read from the manual, which other tests compare with what the daemons log and serve."""
    manual = (Path(zmr.__file__).parents[1] / "docs/monitoring.md").read_text()
    event_rows = re.findall(r"^\| `(\w+\.\w+)` \| \w+ \|([^|]*)\|", manual, re.MULTILINE)
    metric_rows = re.findall(r"^\| `(zmr_\w+)` \|([^|]*)\|", manual, re.MULTILINE)
    for name, fields in event_rows + metric_rows:
        yield name
        yield from (f"{name} {field}" for field in re.findall(r"`(\w+)`", fields))


COLLECTORS = {
    "api": list_api_names,
    "flags": list_flags,
    "report": list_report_fields,
    "events_and_metrics": list_events_and_metrics,
}
