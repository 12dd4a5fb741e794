"""The output and exit status of the commands that write a report."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from typer import Exit

from bcr_core.cli import terminal


def print_report_and_exit(
    summary: dict[str, Any] | None,
    directory: Path,
    as_json: bool,
    format_summary: Callable[[dict[str, Any]], list[str]] | None = None,
) -> NoReturn:
    """Print `summary`, and exit with status 3 if it lists failures. It is None outside the main process.

    The text output is the lines of `format_summary`, or by default the tables.md in `directory`.
    """
    if summary is None:
        raise Exit(0)
    if format_summary:
        tables = "\n".join(format_summary(summary))
    else:
        tables = (directory / "tables.md").read_text(encoding="utf-8").rstrip()
    failures = [f"Failed {failure}" for failure in summary.get("failed", [])]
    terminal.print_result(as_json, summary, tables, "", f"Report: {directory / 'report.html'}", *failures)
    raise Exit(3 if failures else 0)
