"""Runs the benchmark for each pair of a data set and a model, and reports the pairs side by side."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bcr_core import files
from bcr_core.data.cases import CaseList, SamplingRules
from bcr_core.errors import InputError
from bcr_core.events import EventGenerator, Status
from bcr_core.experiments.bench.headline import TABLE_1_SCORES, TABLE_2_SCORES, RunSummaries, build_comparison_table
from bcr_core.experiments.bench.options import BenchOptions
from bcr_core.experiments.bench.run import Bench
from bcr_core.experiments.bench.summary import LEGEND
from bcr_core.runs.report import write_report
from bcr_core.runs.runner import get_process_state
from bcr_core.runs.store import Store

TABLE_SCORES = {
    "Concealment and caption quality (the paper's Table 1)": TABLE_1_SCORES,
    "Perceptual fidelity (the paper's Table 2)": TABLE_2_SCORES,
    "Verdict and open-vocabulary GH": ("hidden", "GH_open"),
}


def run_benchmarks(
    samples: Sequence[CaseList], rules: SamplingRules, model_options: Sequence[BenchOptions], output_directory: Path
) -> EventGenerator[dict[str, Any] | None]:
    """Run each of `model_options` on each of `samples`. Return the summary, or None outside the main process.

    A single run is stored in `output_directory`. Several runs are stored in its subdirectories DATASET/MODEL.
    """
    if len(samples) == len(model_options) == 1:
        store = Store.open_for_writing(output_directory, "bench")
        return (yield from Bench(samples[0], rules, model_options[0], store).run_benchmark())
    store = Store.open_for_writing(output_directory, "comparison")
    datasets = _build_dataset_labels([sample.source.path for sample in samples])
    _check_distinct(datasets, "data set")
    _check_distinct([options.spec.id for options in model_options], "model")
    benches = {}
    for options in model_options:  # the outer loop, so that each model runs on all data sets in sequence
        for dataset, sample in zip(datasets, samples, strict=True):
            directory = output_directory / _get_directory_name(dataset) / _get_directory_name(options.spec.id)
            run_options = replace(options, methods=[replace(method) for method in options.methods])
            run_store = Store.open_for_writing(directory, "bench")
            benches[dataset, options.spec.id] = Bench(sample, rules, run_options, run_store)
    summaries: dict[str, dict[str, Any]] = {dataset: {} for dataset in datasets}
    for dataset, model in list(benches):
        yield Status(f"Data set {dataset}, model {model}", is_persistent=True)
        summaries[dataset][model] = yield from benches.pop((dataset, model)).run_benchmark()
    return _write_comparison(store, summaries) if get_process_state().is_main_process else None


def _build_dataset_labels(paths: Sequence[Path]) -> list[str]:
    """Return each path's stem, prefixed with as many parent directories as make the labels distinct."""
    components = [(*path.resolve().parent.parts[1:], path.resolve().stem) for path in paths]
    for depth in range(1, max(map(len, components)) + 1):
        labels = ["/".join(parts[-depth:]) for parts in components]
        if len(set(labels)) == len(labels):
            break
    return labels


def _get_directory_name(label: str) -> str:
    return files.fit_name(files.slugify_text(label), "")


def _check_distinct(labels: Sequence[str], kind: str) -> None:
    """Raise `InputError` if two of `labels` map to the same directory name."""
    names = [files.casefold_name(_get_directory_name(label)) for label in labels]
    ((name, count),) = Counter(names).most_common(1)
    if count > 1:
        raise InputError(f"The {kind} name {labels[names.index(name)]} occurs {count} times; pass each {kind} once.")


def _write_comparison(store: Store, summaries: RunSummaries) -> dict[str, Any]:
    tables = [build_comparison_table(title, summaries, scores) for title, scores in TABLE_SCORES.items()]
    failures = [
        f"{dataset}, {model}, {failure}"
        for dataset, by_model in summaries.items()
        for model, summary in by_model.items()
        for failure in summary["failed"]
    ]
    summary = {"datasets": summaries, "failed": failures}
    return write_report(store, "Concealment benchmark", summary, tables, descriptions=LEGEND)
