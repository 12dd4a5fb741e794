"""Renders tables as plain text, Markdown, CSV and LaTeX, escaping each format's special characters."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bcr_core.runs.stats import Estimate

LATEX_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "]": "{]}",
        "–": "--",
        "τ": r"$\tau$",
        "λ": r"$\lambda$",
    }
)
MARKDOWN_SPECIAL_CHARACTERS = re.compile(r"([\\`*|<>&]|\](?=\()|(?<!\w)_)")
FORMULA_PREFIX = re.compile(r"\s*[=+\-@]")  # spreadsheets evaluate such a cell as a formula
UTF8_BOM = "\ufeff"  # without it Excel assumes another encoding


@dataclass
class Table:
    """Cells indexed by row label, then by column. If `plotted`, the report adds a bar chart per column."""

    title: str
    rows: Mapping[str, Mapping[str, Estimate | str]]
    plotted: bool = False

    @property
    def columns(self) -> list[str]:
        """The union of the rows' column names, in order of first occurrence."""
        return list(dict.fromkeys(column for row in self.rows.values() for column in row))

    @property
    def cells(self) -> list[list[str]]:
        """The cell strings as [row][column], including the header row and the label column."""
        body = [[label, *(str(row.get(column, "")) for column in self.columns)] for label, row in self.rows.items()]
        return [["", *self.columns], *body]

    def with_labels(self, labels: Mapping[str, str]) -> "Table":
        """Return a copy with row labels and column names mapped through `labels`."""
        rows = {
            labels.get(label, label): {labels.get(column, column): cell for column, cell in row.items()}
            for label, row in self.rows.items()
        }
        return Table(self.title, rows, self.plotted)


def format_number(value: float | None, digits: int) -> str:
    """Return `value` with `digits` decimals, or a dash if it is None."""
    return "–" if value is None else f"{value:.{digits}f}"


def render_text(table: Table) -> list[str]:
    """Return the lines of `table` as plain text with aligned columns, omitting confidence intervals."""
    rows = {
        label: {column: cell._replace(low=None) if isinstance(cell, Estimate) else cell for column, cell in row.items()}
        for label, row in table.rows.items()
    }
    cells = Table(table.title, rows).cells
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [table.title, *("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)]


def render_markdown(tables: Sequence[Table], legend: Mapping[str, str] | None = None) -> Iterator[str]:
    """Yield the Markdown source of `tables`, followed by `legend`, which maps terms to definitions."""
    for table in tables:
        header, *body = ["| " + " | ".join(map(_escape_markdown, row)) + " |\n" for row in table.cells]
        yield f"## {_escape_markdown(table.title)}\n\n"
        yield header
        yield "|" + " --- |" * (1 + len(table.columns)) + "\n"
        yield from body
        yield "\n"
    if legend:
        yield "## Legend\n\n"
        yield from (f"- **{name}**: {_escape_markdown(description)}\n" for name, description in legend.items())


def _escape_markdown(text: str) -> str:
    return MARKDOWN_SPECIAL_CHARACTERS.sub(r"\\\1", " ".join(text.split()))


def render_latex(tables: Sequence[Table]) -> Iterator[str]:
    """Yield the LaTeX source of `tables`."""
    for table in tables:
        header, *body = [" & ".join(cell.translate(LATEX_ESCAPES) for cell in row) + " \\\\\n" for row in table.cells]
        yield "\\begin{table}\n"
        yield "\\caption{" + table.title.translate(LATEX_ESCAPES) + "}\n"
        yield "\\begin{tabular}{l" + "r" * len(table.columns) + "}\n"
        yield header + "\\hline\n"
        yield from body
        yield "\\end{tabular}\n\\end{table}\n\n"


def to_long_form(tables: Sequence[Table]) -> Iterator[dict[str, Any]]:
    """Yield one record per cell of `tables`, with an estimate's fields as numbers."""
    for table in tables:
        for label, row in table.rows.items():
            for column, cell in row.items():
                value, low, high, n = cell if isinstance(cell, Estimate) else (cell, None, None, None)
                coordinates = {"table": table.title, "row": label, "column": column}
                yield {**coordinates, "value": value, "low": low, "high": high, "n": n}


def render_csv(rows: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """Yield the CSV lines of `rows`. The first row's keys form the header."""
    for index, row in enumerate(rows):
        if index == 0:
            yield UTF8_BOM + _format_csv_line(row.keys())
        yield _format_csv_line(row.values())


def _format_csv_line(cells: Iterable[Any]) -> str:
    escaped_cells = ["'" + cell if isinstance(cell, str) and FORMULA_PREFIX.match(cell) else cell for cell in cells]
    buffer = io.StringIO()
    csv.writer(buffer).writerow(escaped_cells)
    return buffer.getvalue()
