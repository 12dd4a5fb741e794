"""`bcr report`: merges the rows of finished runs into one publishable directory, and rebuilds its tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bcr_core import files
from bcr_core.errors import InputError
from bcr_core.experiments.bench.methods import select_base_method
from bcr_core.experiments.bench.migrations import migrate_row
from bcr_core.experiments.bench.rows import BenchRow
from bcr_core.experiments.bench.summary import LEGEND, Summary
from bcr_core.runs.store import LISTING, build_conflict_error, read_listing, write_listing
from bcr_core.runs.tables import render_latex, render_markdown

SUMMARY_NAME = "summary.json"
OUTPUT_NAMES = (LISTING, SUMMARY_NAME, "tables.md", "tables.tex", "chart.svg")
RUN_METADATA_KEYS = ("detector", "transfer_model", "verdict_code", "caption_tokens", "hardware", "versions")


@dataclass
class MethodRows:
    """One method's rows and metadata from a run."""

    rows: list[BenchRow]
    constraints: dict[str, str]
    defences: list[str]
    metadata: dict[str, Any]  # the method's settings, and `RUN_METADATA_KEYS`


def collect_runs(run_directories: Sequence[Path], output_directory: Path, against: str | None = None) -> dict[str, Any]:
    """Merge the runs into `output_directory`, replacing methods of the same name. Return the new summary."""
    methods = _read_collected(output_directory)
    for directory in run_directories:
        methods |= _read_run(directory)
    if not methods:
        raise InputError(f"{output_directory} has no rows yet; pass an output directory of `bcr bench`.")
    rows = [row for method in methods.values() for row in method.rows]
    models = sorted({row.model for row in rows})
    if len(models) > 1:
        raise InputError(f"The runs use different models ({', '.join(models)}); pass a separate --out for each.")
    constraints = {name: method.constraints for name, method in methods.items()}
    defences = list(dict.fromkeys(defence for method in methods.values() for defence in method.defences))
    summary = Summary(rows, constraints, select_base_method(against, list(methods)), defences)
    record = {
        "format": files.FORMAT_VERSION,
        **summary.to_dict(),
        "model": models[0],
        "runs": {name: method.metadata for name, method in methods.items()},
    }
    tables = summary.build_tables()
    write_listing(output_directory, rows)
    files.write_json(output_directory / SUMMARY_NAME, record)
    files.write_atomically(output_directory / "tables.md", render_markdown(tables, LEGEND))
    files.write_atomically(output_directory / "tables.tex", render_latex(tables))
    files.write_atomically(output_directory / "chart.svg", summary.build_chart().render_svg())
    return record


def _read_collected(output_directory: Path) -> dict[str, MethodRows]:
    """Return the methods that `collect_runs` stored earlier. Raise `InputError` for another command's files."""
    files.check_output_path(output_directory / SUMMARY_NAME, overwrite=True)
    existing_names = [name for name in OUTPUT_NAMES if (output_directory / name).exists()]
    if not existing_names:
        return {}
    if SUMMARY_NAME not in existing_names or "runs" not in _read_summary(output_directory):
        raise build_conflict_error(output_directory, existing_names[0])
    return _read_run(output_directory)


def _read_summary(directory: Path) -> dict[str, Any]:
    path = directory / SUMMARY_NAME
    summary = files.read_json(path) if path.is_file() else None
    return summary if isinstance(summary, dict) else {}


def _read_run(directory: Path) -> dict[str, MethodRows]:
    summary = _read_summary(directory)
    rows = [_strip_paths(migrate_row(row, summary)) for row in read_listing(directory, BenchRow)]
    unfinished_error = InputError(f"{directory} has no finished benchmark; complete `bcr bench` with it as --out.")
    if not rows or {row.method for row in rows} - set(summary.get("methods", ())):
        raise unfinished_error
    methods = {}
    for name, method_summary in summary["methods"].items():
        method_rows = [row for row in rows if row.method == name]
        if len({row.case for row in method_rows}) != method_summary["n"] or any(
            "hidden_saved" not in dict(row) for row in method_rows
        ):
            raise unfinished_error
        if method_rows:
            methods[name] = MethodRows(
                method_rows,
                method_summary["allowed"],
                list(method_summary.get("defences", ())),
                _get_method_metadata(summary, name),
            )
    return methods


def _get_method_metadata(summary: dict[str, Any], method: str) -> dict[str, Any]:
    if "runs" in summary:
        return summary["runs"][method]
    return {"settings": summary["settings"][method], **{key: summary.get(key) for key in RUN_METADATA_KEYS}}


def _strip_paths(row: BenchRow) -> BenchRow:
    """Return `row` without directories, keyed by file name and target so that different case lists pair up."""
    image_name = Path(row.image).name
    boxes = " ".join(",".join(map(str, box)) for box in row.boxes)
    return row.model_copy(update={"image": image_name, "case": f"{image_name} {row.object} {boxes}"})
