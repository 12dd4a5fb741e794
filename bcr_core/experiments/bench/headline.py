"""Tables built from stored summaries: the terminal's headline table, and several runs side by side."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from bcr_core.runs.stats import Estimate
from bcr_core.runs.tables import Table, render_text

TABLE_1_SCORES = ("C", "GP", "GH", "SD")
TABLE_2_SCORES = ("SSIM", "LPIPS")
PAPER_SCORES = (*TABLE_1_SCORES, *TABLE_2_SCORES)

RunSummaries = Mapping[str, Mapping[str, Mapping[str, Any]]]  # data set -> model -> that run's summary


def format_method_label(name: str, is_shortened: bool) -> str:
    """Return the label of method `name` in tables and charts."""
    return f"{name} (shortened)" if is_shortened else name


def build_comparison_table(title: str, summaries: RunSummaries, scores: Sequence[str]) -> Table:
    """Return a table with a row per data set and method, and a column per model and score."""
    rows: dict[str, dict[str, Estimate]] = defaultdict(dict)
    for dataset, by_model in summaries.items():
        runs = [summary["methods"] for summary in by_model.values()]
        for model, summary in by_model.items():
            for name, method in summary["methods"].items():
                is_shortened = any(methods[name]["shortened"] for methods in runs if name in methods)
                row = rows[f"{dataset}: {format_method_label(name, is_shortened)}"]
                row |= {f"{model} {score}": Estimate(**method["intervals"][score]) for score in scores}
    return Table(title, rows)


def format_headline(summary: Mapping[str, Any]) -> list[str]:
    """Return the lines of the headline table of a run's or a comparison's `summary`, without intervals."""
    title = "Mean scores (n: cases with that score)"
    if "datasets" in summary:
        table = build_comparison_table(title, summary["datasets"], TABLE_1_SCORES)
    else:
        scores = (*PAPER_SCORES, summary["verdict_score"])
        rows = {
            format_method_label(name, method["shortened"]): {
                score: Estimate(**method["intervals"][score]) for score in scores
            }
            for name, method in summary["methods"].items()
        }
        table = Table(title, rows)
    return render_text(table)
