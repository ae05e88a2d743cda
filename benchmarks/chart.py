"""A bar chart of the standard suite's results."""

import json
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from benchmarks.comparisons import MEAN_ROW_NAME
from zmr.units import MB

_LABEL_AND_COLOR_BY_ENGINE = {
    "spark-rdd": ("PySpark RDD", "#9aa3ad"),
    "zmr": ("zmr, per record", "#1f6feb"),
    "spark-sql": ("Spark SQL", "#9aa3ad"),
    "zmr-batch": ("zmr, batch", "#1f6feb"),
    "duckdb": ("DuckDB", "#9aa3ad"),
}
_PANEL_WIDTH = 390
_PANEL_HEIGHT = 150
_LABEL_WIDTH = 120
_MAX_BAR_WIDTH = 210
_ROW_HEIGHT = 22
_TITLE_HEIGHT = 40


def draw_chart(arguments: Namespace) -> None:
    """Draw the JSON results of `suite` as an SVG bar chart."""
    results = json.loads(arguments.json.read_text())
    rows = [row for row in results["rows"] if row["workload"] != MEAN_ROW_NAME]
    title = f"Seconds for {results['size'] / MB:g} MB on {results['machine']['cores']} cores. Shorter is better."
    size = f'width="{2 * _PANEL_WIDTH}" height="{_TITLE_HEIGHT + (len(rows) + 1) // 2 * _PANEL_HEIGHT}"'
    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#1f2328">',
        f'<title>{title}</title><rect {size} fill="#fff"/><text x="12" y="24" font-size="15">{title}</text>',
    ]
    for index, row in enumerate(rows):
        x_offset, y_offset = index % 2 * _PANEL_WIDTH, _TITLE_HEIGHT + index // 2 * _PANEL_HEIGHT
        elements += [f'<g transform="translate({x_offset} {y_offset})">', *_draw_panel(row), "</g>"]
    arguments.svg.write_text("\n".join([*elements, "</svg>\n"]))


def _draw_panel(row: dict[str, Any]) -> Iterator[str]:
    yield f'<text x="{_LABEL_WIDTH}" y="14" font-weight="bold">{row["workload"]}</text>'
    seconds_by_engine = {engine: row[engine] for engine in _LABEL_AND_COLOR_BY_ENGINE if engine in row}
    for index, (engine, seconds) in enumerate(seconds_by_engine.items(), 1):
        label, color = _LABEL_AND_COLOR_BY_ENGINE[engine]
        y_offset = index * _ROW_HEIGHT
        bar_width = _MAX_BAR_WIDTH * seconds / max(seconds_by_engine.values())
        yield f'<text x="{_LABEL_WIDTH - 8}" y="{y_offset + 13}" text-anchor="end">{label}</text>'
        yield f'<rect x="{_LABEL_WIDTH}" y="{y_offset}" width="{bar_width:.1f}" height="17" fill="{color}"/>'
        yield f'<text x="{_LABEL_WIDTH + bar_width + 6:.1f}" y="{y_offset + 13}">{seconds:.1f}</text>'
