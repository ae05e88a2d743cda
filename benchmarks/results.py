"""Output of benchmark results."""

import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

import psutil

from zmr.units import GB


class ResultTable:
    """A table that is printed as Markdown and saved as JSON after each row."""

    def __init__(self, directory: Path, name: str, **settings: Any) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._path = directory / f"{name}.json"
        self._column_names: list[str] = []
        self.rows: list[dict[str, Any]] = []
        self._document = {"command": sys.argv[1:], "machine": _read_machine_info(), **settings, "rows": self.rows}
        print(f"\n### {name}\n")

    def add_row(self, cells: dict[str, Any], **details: Any) -> None:
        """Print and save `cells`. `details` are saved but not printed. The first row defines the columns."""
        if not self._column_names:
            self._column_names = list(cells)
            print(f"| {' | '.join(cells)} |\n{'|---' * len(cells)}|")
        print(f"| {' | '.join(_format_cell(cells.get(name, '')) for name in self._column_names)} |", flush=True)
        self.rows.append(cells | details)
        self._path.write_text(json.dumps(self._document, indent=2) + "\n")


def _format_cell(cell: Any) -> str:
    return f"{cell:,.2f}" if isinstance(cell, float) else str(cell)


def _read_machine_info() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return {
        "processor": next((line.partition(": ")[2] for line in lines if line.startswith("model name")), ""),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gb": round(psutil.virtual_memory().total / GB),
        "python": platform.python_version(),
    }
