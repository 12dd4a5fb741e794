"""Writes the summary, tables and HTML report of a finished run."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2

from bcr_core import files
from bcr_core.images.io import build_preview_url, load_image
from bcr_core.models.loading import hardware
from bcr_core.runs.chart import Chart
from bcr_core.runs.stats import Estimate
from bcr_core.runs.store import Store
from bcr_core.runs.tables import Table, render_csv, render_latex, render_markdown, to_long_form
from bcr_core.version import __version__

MAX_GALLERY_CASES = 100  # bounds the size of report.html; results.csv has every caption
THUMBNAIL_SIDE = 320
LIBRARIES = ("torch", "transformers", "pillow")
TEMPLATE = Path(__file__).with_suffix(".html")


@dataclass
class Tile:
    """One image of the report's gallery."""

    label: str
    path: Path
    caption: str
    verdict: str = ""

    @property
    def data_url(self) -> str:
        """A thumbnail of `path`, as a data URL."""
        return build_preview_url(load_image(self.path), THUMBNAIL_SIDE)


def write_report(
    store: Store,
    title: str,
    summary: dict[str, Any],
    tables: Sequence[Table],
    rows: Iterable[Mapping[str, Any]] = (),
    gallery: Iterable[tuple[str, list[Tile]]] = (),
    descriptions: Mapping[str, str] | None = None,
    chart: Chart | None = None,
) -> dict[str, Any]:
    """Write summary.json, the tables, results.csv, report.html and chart.svg. Return the stored summary.

    `descriptions` maps score names to their legend entries.
    """
    versions = {"bcr-studio": __version__} | {name: metadata.version(name) for name in LIBRARIES}
    summary = {"format": files.FORMAT_VERSION, **summary, "hardware": hardware.describe_device(), "versions": versions}
    run_metadata = {name: value for name, value in summary.items() if name not in ("methods", "paired", "datasets")}
    tables = [table for table in tables if table.rows]
    template = jinja2.Template(TEMPLATE.read_text(encoding="utf-8"), autoescape=True)
    svg = chart.render_svg() if chart else None
    html = template.generate(
        title=title,
        tables=tables,
        build_plots=_build_plots,
        chart=svg,
        gallery=islice(gallery, MAX_GALLERY_CASES),
        max_gallery_cases=MAX_GALLERY_CASES,
        descriptions=descriptions or {},
        run_metadata=json.dumps(run_metadata, indent=1),
    )
    with store.lock:
        files.write_json(store.directory / "summary.json", summary)
        files.write_atomically(store.directory / "tables.md", render_markdown(tables, descriptions))
        files.write_atomically(store.directory / "tables.tex", render_latex(tables))
        files.write_atomically(store.directory / "tables.csv", render_csv(to_long_form(tables)))
        files.write_atomically(store.directory / "results.csv", render_csv(rows))
        files.write_atomically(store.directory / "report.html", html)
        if svg:
            files.write_atomically(store.directory / "chart.svg", svg)
    return summary


def _build_plots(table: Table) -> Iterator[tuple[str, float, dict[str, Estimate]]]:
    """Yield (column, axis maximum, estimates by row label) for each numeric column of a plotted `table`."""
    if not table.plotted:
        return
    for column in table.columns:
        cells = {label: row.get(column) for label, row in table.rows.items()}
        bars = {label: cell for label, cell in cells.items() if isinstance(cell, Estimate) and cell.n}
        if bars:
            max_value = max(bar.high or bar.mean or 0 for bar in bars.values())
            yield column, max(1.0, max_value), bars
