"""The terminal output of a batch and of a dry run."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from bcr_core.batch.layout import NOTHING_FOUND
from bcr_core.batch.review import Review
from bcr_core.batch.run import BatchOutcome
from bcr_core.cli import terminal
from bcr_core.evaluation.verdict import HIDDEN


def print_outcome(outcome: BatchOutcome, output_directory: Path, as_json: bool) -> int:
    """Print `outcome` and return the exit status."""
    nothing_found = [row.picture for row in outcome.rows if row.picture.startswith(f"{NOTHING_FOUND}/")]
    other_rows = [row for row in outcome.rows if row.picture not in nothing_found]
    not_hidden = {row.picture: row.verdict for row in other_rows if row.verdict != HIDDEN}
    data = {
        "results": [row.model_dump(mode="json") for row in outcome.rows],
        "not_hidden": not_hidden,
        "nothing_found": nothing_found,
        "skipped": outcome.skipped,
        "failed": [row.model_dump(mode="json") for row in outcome.failed],
        "left_out": outcome.left_out,
        "demoted": outcome.demoted,
        "private_directory": str(outcome.private_directory),
    }
    hidden_count = len(other_rows) - len(not_hidden)
    image_count = len(outcome.rows) + outcome.missing_count
    lines = [f"{hidden_count} of {image_count} hidden; the files are in {output_directory}"]
    lines += [f"Not hidden: {path} ({verdict})" for path, verdict in not_hidden.items()]
    lines += [f"Not hidden: {path} (from an earlier run, with other targets)" for path in outcome.demoted]
    lines += [f"Nothing found: {path}" for path in nothing_found]
    lines += [f"Skipped {skip}" for skip in outcome.skipped]
    lines += [f"Failed {failure}" for failure in outcome.failed]
    lines += [f"Photos left out, {reason}: {count}" for reason, count in outcome.left_out.items()]
    lines.append(f"Full results, which name what was concealed, are private: {outcome.private_directory}")
    terminal.print_result(as_json, data, *lines)
    return 0 if hidden_count == image_count and not (outcome.skipped or outcome.failed or outcome.demoted) else 3


def print_review(review: Review, arguments: Sequence[str], as_json: bool) -> None:
    """Print `review`, and the command that conceals its cases with the options in `arguments`."""
    command = shlex.join(["bcr", "conceal", str(review.cases), *arguments])
    data = {
        "cases": str(review.cases),
        "contact_sheets": [str(path) for path in review.contact_sheets],
        "found": review.region_counts,
        "nothing_found": [str(path) for path in review.nothing_found],
        "skipped": review.skipped,
        "command": command,
    }
    counts = ", ".join(f"{name}: {count}" for name, count in review.region_counts.items())
    lines = [f"Regions in {review.image_count} photos: {counts or 'none'}. Nothing was concealed."]
    lines += [f"Nothing found: {path}" for path in review.nothing_found]
    lines += [f"Skipped {skip}" for skip in review.skipped]
    lines += [f"Contact sheet: {path}" for path in review.contact_sheets]
    lines += [f"Each number on a sheet is a line of {review.cases}", "Delete, change or add lines, then run:"]
    terminal.print_result(as_json, data, *lines, f"  {command}")
