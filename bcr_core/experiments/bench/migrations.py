"""Migrates the benchmark rows of earlier releases in memory. Their files are not modified."""

from typing import Any

from bcr_core.evaluation.grid import AS_SAVED
from bcr_core.events import Cell
from bcr_core.experiments.bench.rows import BenchRow
from bcr_core.experiments.bench.scores import DESCRIPTIONS


def migrate_row(row: BenchRow, summary: dict[str, Any]) -> BenchRow:
    """Return a row of the run with this `summary` in the current schema. A score that it did not measure is None."""
    scores = row.model_extra or {}
    updates: dict[str, Any] = {name: None for name in DESCRIPTIONS if not hasattr(row, name) and name != "hidden_saved"}
    if summary.get("versions", {}).get("bcr-studio") == "0.1.0" and not row.grid:
        # The only judge was the named model on the saved file, and `invented` came from the detector.
        updates |= {
            "hidden_saved": scores.get("hidden"),
            "grid": [Cell(row.model, AS_SAVED, row.verdict, tuple(row.after.signs))],
            "ungrounded": row.invented,
            "invented": [],
        }
    return row.model_copy(update=updates)
