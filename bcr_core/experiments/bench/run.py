"""Runs and scores every method on every case of one data set, for one model."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from bcr_core import files
from bcr_core.data.annotations import SkippedInput
from bcr_core.data.case import Case
from bcr_core.data.cases import CaseList, SamplingRules
from bcr_core.data.jsonl import serialise_case
from bcr_core.diagnostics import speed
from bcr_core.errors import InputError
from bcr_core.evaluation.verdict import NO_ANSWER
from bcr_core.events import EventGenerator, Status
from bcr_core.experiments.bench import scores
from bcr_core.experiments.bench.checks import Check, build_checks
from bcr_core.experiments.bench.image_matching import match_images
from bcr_core.experiments.bench.methods import BenchMethod, DirectoryMethod
from bcr_core.experiments.bench.options import BenchOptions
from bcr_core.experiments.bench.row_builder import RowBuilder, Trial
from bcr_core.experiments.bench.rows import BenchRow, CheckRow
from bcr_core.experiments.bench.summary import Summary
from bcr_core.models.detectors.objects import get_default_detector
from bcr_core.models.loading import hardware
from bcr_core.pipelines.judge_selection import get_held_out_judge, get_tiled_variant
from bcr_core.runs.identity import get_verdict_identity
from bcr_core.runs.runner import RowTask, RunOutcome, get_process_state, run_tasks
from bcr_core.runs.store import LISTING, Store, read_listing

TIMED_STEPS = 10  # of the published loop


class Bench:
    """One benchmark run. The constructor plans the trials, so invalid input fails before any file is written."""

    def __init__(self, sample: CaseList, rules: SamplingRules, options: BenchOptions, store: Store) -> None:
        self.sample = sample
        self.rules = rules
        self.options = options
        self.store = store
        self.detector = options.detector or get_default_detector()
        self.row_builder = RowBuilder(options.spec, self.detector, store, options.caption_tokens)
        judges = [judge for judge in (options.transfer, *options.judges) if judge]
        self.checks = build_checks(
            options.spec, options.checks, judges, self.detector, options.defences, options.caption_tokens
        )
        self.skips = list(sample.skips)
        self.trials = list(self._plan_trials())
        self._check_inputs_exist()
        if not self.trials:
            raise InputError(f"No case can be run; the first error is in {self.skips[0]}")

    def _plan_trials(self) -> Iterator[Trial]:
        for method in self.options.methods:
            if isinstance(method, DirectoryMethod):
                method.image_paths = match_images(method.directory, self.sample.cases)
        setup = self._get_setup_identity()
        for case in self.sample.cases:
            try:
                identity = files.hash_file(case.image), case.identity, setup
            except InputError as error:
                self.skips.append(SkippedInput(case.location, str(error)))
                continue
            for method in self.options.methods:
                try:
                    yield from self._build_trials(case, method, identity)
                except InputError as error:
                    self.skips.append(SkippedInput(case.location, str(error)))

    def _get_setup_identity(self) -> list[Any]:
        """Return the inputs that are common to all row keys."""
        spec = self.options.spec
        reach = self.options.methods[0].settings.reach
        models = [spec.identity, get_held_out_judge(spec).identity if reach == "wide" else None]
        evaluation = [self.detector, get_verdict_identity(), self.options.caption_tokens]
        return [spec.id, models, reach, hardware.get_precision(), *evaluation]

    def _build_trials(self, case: Case, method: BenchMethod, identity: Any) -> Iterator[Trial]:
        seed_count = self.options.seed_count if method.uses_seed else 1
        for seed in range(method.settings.seed, method.settings.seed + seed_count):
            seeded = method.with_seed(seed)
            title = f"{method.name}, seed {seed}" if seed_count > 1 else method.name
            yield Trial(case, seeded, files.hash_values(identity, seeded.get_identity(case)), title)

    def _check_inputs_exist(self) -> None:
        """Raise `InputError` if rows of the previous report would be dropped because their input files are missing."""
        planned = {(trial.case.image.name, trial.method.name) for trial in self.trials}
        methods = {method.name for method in self.options.methods}
        listed = {(Path(row.image).name, row.method) for row in read_listing(self.store.directory, BenchRow)}
        missing_names = {image for image, method in listed - planned if method in methods}
        sampled = {case.image for case in self.sample.cases}
        for image in self.sample.images:
            if image.name in missing_names and (image in sampled or not image.is_file()):
                missing = f"a method's output image for {image.name}" if image.is_file() else str(image)
                raise InputError(
                    f"{self.store.directory} has results for {missing}, which no longer exists; "
                    "restore it, pass the image directory as --images, or pass a different --out."
                )

    def run_benchmark(self) -> EventGenerator[dict[str, Any] | None]:
        """Compute the missing rows and write the report. Return the summary, or None outside the main process."""
        is_main = get_process_state().is_main_process
        for skip in self.skips:
            yield Status(f"Skipped {skip}", is_persistent=True)
        tasks = [self._build_task(trial) for trial in self.trials]
        outcome = yield from run_tasks(self.store, tasks, self.row_builder.load_models, self._load_rows)
        finished = self._load_finished_trials()
        published_seconds = None
        if self.options.measure_speed and finished and is_main:
            prepared = yield from self.row_builder.get_prepared_image(finished[0][0].case)
            step_seconds = yield from speed.time_published_step(prepared.attack_input, TIMED_STEPS)
            published_seconds = speed.PUBLISHED_STEPS * step_seconds
        self.row_builder.release_prepared_image()
        for check in self.checks:
            outcome += yield from self._run_check(check, finished)
        if not is_main:
            return None
        outcome = RunOutcome(skipped=[str(skip) for skip in self.skips]) + outcome
        return self._write_report(
            [self._merge_checks(trial, row) for trial, row in finished], outcome, published_seconds
        )

    def _build_task(self, trial: Trial) -> RowTask:
        case = trial.case
        title = f"{case.object or 'the region'} in {case.image.name}"
        return RowTask(trial.key, case.location, partial(self.row_builder.build_row, trial), trial.labels, title)

    def _load_finished_trials(self) -> list[tuple[Trial, BenchRow]]:
        stored = [(trial, self.store.get_row(trial.key, BenchRow)) for trial in self.trials]
        return [(trial, row.model_copy(update=trial.labels)) for trial, row in stored if row]

    def _load_rows(self) -> list[BenchRow]:
        return [row for _, row in self._load_finished_trials()]

    def _run_check(self, check: Check, finished: Sequence[tuple[Trial, BenchRow]]) -> EventGenerator[RunOutcome]:
        tasks = []
        for trial, row in finished:
            key = _get_check_key(check, trial, row)
            if key is None:
                continue
            stored = self.store.get_row(key, CheckRow)
            if stored and any(cell.verdict == NO_ANSWER for cell in stored.cells):
                self.store.discard_row(key)  # retry the query
            build_row = partial(check.evaluate_row, trial.case, row, self.store.directory / row.picture)
            labels = {**trial.labels, "method": f"{row.method}, querying {check.name}"}
            tasks.append(RowTask(key, row.case, build_row, labels))
        return (yield from run_tasks(self.store, tasks, activity=f"Querying {check.name}"))

    def _merge_checks(self, trial: Trial, row: BenchRow) -> BenchRow:
        """Return `row` as results.jsonl lists it, with the checks' cells and outputs and the derived scores."""
        cells = []
        by_name = list(row.by_name)
        judges = dict(row.judges)
        for check in self.checks:
            key = _get_check_key(check, trial, row)
            if key and (check_row := self.store.get_row(key, CheckRow)):
                cells += check_row.cells
                by_name += check_row.by_name
                if check_row.as_saved:
                    judges[check.name] = check_row.as_saved
        row = row.model_copy(update={"checks": cells, "by_name": by_name, "judges": judges})
        transfer = self.options.transfer.id if self.options.transfer else None
        return row.model_copy(
            update=scores.compute_verdict_scores(row, transfer, bool(get_tiled_variant(self.options.spec)))
        )

    def _write_report(
        self, rows: list[BenchRow], outcome: RunOutcome, published_seconds: float | None
    ) -> dict[str, Any]:
        if not rows:
            if outcome.failed and not (self.store.directory / LISTING).exists():
                self.store.write_listing(outcome.failed)
            raise InputError(f"No case produced a row; the first error is in {outcome.messages[0]}")
        self.store.write_listing([*rows, *outcome.failed])
        self._export_cases()
        options = self.options
        defences = [defence.name for defence in options.defences]
        constraints = {method.name: method.constraints for method in options.methods}
        summary = Summary(rows, constraints, options.base_method, defences, published_seconds)
        return summary.write_report(self.store, self._build_metadata(rows, outcome))

    def _export_cases(self) -> None:
        path = self.store.directory / "cases.jsonl"
        if not files.is_same_file(path, self.sample.source.path):  # a rerun on a subset must not truncate its input
            cases = {trial.case.location: trial.case for trial in self.trials}
            files.write_atomically(path, (serialise_case(case, self.store.directory) for case in cases.values()))

    def _build_metadata(self, rows: Sequence[BenchRow], outcome: RunOutcome) -> dict[str, Any]:
        options = self.options
        source = self.sample.source
        errors = outcome.summary
        scored = {row.method for row in rows}
        errors["failed"] += [
            f"{method.name}: it has no row." for method in options.methods if method.name not in scored
        ]
        return {
            "model": options.spec.id,
            "transfer_model": options.transfer.id if options.transfer else None,
            "detector": self.detector,
            "verdict_code": get_verdict_identity(),
            "caption_tokens": options.caption_tokens,
            "cases": len({trial.case.location for trial in self.trials}),
            "seeds": options.seed_count,
            "sampling": {**asdict(self.rules), "images": source.images and str(source.images), "masks": source.masks},
            "left_out": dict(self.sample.excluded),
            **errors,
            "settings": {method.name: _flatten_settings(method) for method in options.methods},
        }


def _get_check_key(check: Check, trial: Trial, row: BenchRow) -> str | None:
    """Return the store key of `check` on `row`, or None if it adds no cell."""
    identity = check.get_identity(row)
    return None if identity is None else files.hash_values(trial.key, row.picture_sha256, identity)


def _flatten_settings(method: BenchMethod) -> dict[str, Any]:
    settings = method.settings
    record = settings.model_dump(mode="json", by_alias=True, exclude={"seconds"})
    return {**record, "layers": record["config"].get("layers", []), "weights": settings.config.weights}
