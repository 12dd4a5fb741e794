"""`bcr ghost bench`: success rates by class on CLIP-ranked images, FID, and the τ and λ_clip sweeps."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from bcr_core import files
from bcr_core.data.annotations import AnnotatedImage
from bcr_core.errors import InputError
from bcr_core.events import EventGenerator, Status
from bcr_core.experiments.ghost import fid
from bcr_core.experiments.ghost.baselines import BASELINES, Baselines
from bcr_core.experiments.ghost.ranking import Ranking
from bcr_core.experiments.ghost.runs import GhostRow
from bcr_core.images.io import load_image
from bcr_core.methods.ghost.mapper import Mapper
from bcr_core.methods.ghost.settings import RANKER, GhostSettings
from bcr_core.models.loading import hardware
from bcr_core.models.loading.catalogue import ModelSpec
from bcr_core.pipelines import ghost as pipeline
from bcr_core.pipelines.ghost_result import ALREADY_PRESENT, ALREADY_YES, FOOLED
from bcr_core.pipelines.ghost_setup import fetch_mapper_file, prepare_mapper
from bcr_core.runs import report
from bcr_core.runs.identity import get_verdict_identity
from bcr_core.runs.runner import RowTask, RunOutcome, get_process_state, run_tasks
from bcr_core.runs.stats import Estimate, estimate_mean
from bcr_core.runs.store import Row, Store
from bcr_core.runs.tables import Table, format_number

MAX_REFERENCE_IMAGES = 5000  # the maximum size of FID's reference set
CSV_COLUMNS = ("image", "picture", "object", "variant", "verdict", "steps", "seconds")

FidTable = dict[str, dict[str, float | None]]  # image set -> reference set -> FID


@dataclass(frozen=True)
class _Trial:
    image_path: Path
    object: str
    variant: str
    key: str


@dataclass
class GhostBench:
    """Runs each settings variant on each class's base images."""

    annotated_images: list[AnnotatedImage]
    classes: list[str]
    images_per_class: int
    variants: dict[str, GhostSettings]  # by label; they differ in one swept number
    spec: ModelSpec
    store: Store
    embedder: str | None  # ranks the base images; None selects the mapper's
    fid_model: str | None
    diffusion: str
    trials: list[_Trial] = field(default_factory=list)

    @property
    def settings(self) -> GhostSettings:
        """The first variant, which supplies the settings common to all variants."""
        return next(iter(self.variants.values()))

    def run_benchmark(self) -> EventGenerator[dict[str, Any] | None]:
        """Compute the missing rows and write the report. Return the summary on the main process, and otherwise None."""
        is_main = get_process_state().is_main_process
        mapper = prepare_mapper(self.spec, self.settings) if self.settings.method == "ghost" else None
        if self.fid_model:
            fid.load_feature_extractor(self.fid_model)  # fail now, not after the run
        embedder = self.embedder or (mapper.embedder if mapper else RANKER)
        ranking = Ranking(self.annotated_images, self.classes, embedder, self.store)
        outcome = yield from ranking.compute_similarities()
        self._plan_trials(ranking, mapper)
        tasks = [self._build_task(trial, mapper) for trial in self.trials]
        outcome += yield from run_tasks(self.store, tasks, listing=self._load_rows)
        rows = self._load_rows()
        baselines = None
        if mapper and self.fid_model:
            baselines = Baselines(self.store, self.diffusion, self.settings, mapper)
            outcome += yield from baselines.generate_images(Path(row.image) for row in rows if row.verdict == FOOLED)
        if not is_main:
            return None
        if not rows:
            reason = outcome.messages[0].rstrip(".") if outcome.messages else "every image contains the classes"
            raise InputError(f"No image produced a result ({reason}); use other images or classes.")
        yield Status("Writing the report")
        self.store.write_listing([*rows, *outcome.failed])
        return self._write_report(rows, ranking, baselines, outcome)

    def _plan_trials(self, ranking: Ranking, mapper: Mapper | None) -> None:
        mapper_digest = files.hash_file(fetch_mapper_file(self.spec, self.settings)) if mapper else None
        detector = pipeline.get_detector(self.settings).name
        setup = self.spec.identity, hardware.get_precision(), detector, mapper_digest, get_verdict_identity()
        for name in self.classes:
            for path in ranking.get_most_similar(name, self.images_per_class):
                digest = files.hash_file(path)
                for variant, settings in self.variants.items():
                    key = files.hash_values(digest, name, setup, settings.identity)
                    self.trials.append(_Trial(path, name, variant, key))

    def _build_task(self, trial: _Trial, mapper: Mapper | None) -> RowTask:
        case = f"{trial.object} in {trial.image_path.name}"
        return RowTask(trial.key, case, partial(self._build_row, trial, mapper), _get_labels(trial))

    def _build_row(self, trial: _Trial, mapper: Mapper | None) -> EventGenerator[Row]:
        settings = self.variants[trial.variant]
        result = yield from pipeline.generate_image(
            self.spec, load_image(trial.image_path), trial.object, settings, mapper=mapper
        )
        row = GhostRow.model_validate(result.to_dict() | _get_labels(trial))
        if result.data:
            name = files.fit_name(
                f"{files.slugify_text(trial.object)}-{trial.image_path.stem}", f"-{trial.key[:8]}.png"
            )
            row.picture = f"pictures/{files.slugify_text(trial.variant)}/{name}"
            files.write_atomically(self.store.directory / row.picture, result.data)
        return row

    def _load_rows(self) -> list[GhostRow]:
        stored = [(trial, self.store.get_row(trial.key, GhostRow)) for trial in self.trials]
        return [row.model_copy(update=_get_labels(trial)) for trial, row in stored if row]

    def _write_report(
        self, rows: list[GhostRow], ranking: Ranking, baselines: Baselines | None, outcome: RunOutcome
    ) -> dict[str, Any]:
        methods = {}
        success_table: dict[str, dict[str, Estimate | str]] = {}
        fid_scores: FidTable = {}
        for variant in self.variants:
            variant_rows = [row for row in rows if row.variant == variant]
            rates = self._compute_success_rates(variant_rows)
            success_table[variant] = {"n": str(rates["all"].n), **rates}
            methods[variant] = {
                "n": rates["all"].n,
                "success": rates["all"].mean,
                "by_class": {name: rate._asdict() for name, rate in rates.items()},
                "verdicts": dict(Counter(row.verdict for row in variant_rows)),
            }
            fid_scores |= self._compute_fid_table(variant, variant_rows, list(ranking.similarities), baselines)
        fid_table = {
            name: {reference: format_number(value, 1) for reference, value in row.items()}
            for name, row in fid_scores.items()
        }
        tables = [
            Table("Success rate by class", success_table, plotted=True),
            Table(f"FID on {self.fid_model}, against", fid_table),
        ]
        summary = {
            "methods": methods,
            "fid": fid_scores,
            "model": self.spec.id,
            "settings": {variant: settings.model_dump() for variant, settings in self.variants.items()},
            **outcome.summary,
            "ranked_by": ranking.embedder,
            "fid_model": self.fid_model,
        }
        csv_rows = ({column: getattr(row, column) for column in CSV_COLUMNS} for row in rows)
        return report.write_report(
            self.store, "GHOST benchmark", summary, tables, csv_rows, self._iterate_gallery(rows)
        )

    def _compute_success_rates(self, rows: Sequence[GhostRow]) -> dict[str, Estimate]:
        """Return the overall and per-class rates, excluding images that contain the object or already get a yes."""
        eligible_rows = [row for row in rows if row.verdict not in (ALREADY_YES, ALREADY_PRESENT)]
        groups = {"all": eligible_rows} | {
            name: [row for row in eligible_rows if row.object == name] for name in self.classes
        }
        return {
            name: estimate_mean((row.verdict == FOOLED for row in group), fraction=True)
            for name, group in groups.items()
        }

    def _compute_fid_table(
        self, variant: str, rows: Sequence[GhostRow], readable_paths: list[Path], baselines: Baselines | None
    ) -> FidTable:
        """Return the FID of the successful images, and of the baselines for the same source images."""
        if not self.fid_model:
            return {}
        successful_rows = [row for row in rows if row.verdict == FOOLED]
        originals = [Path(row.image) for row in successful_rows]
        reference_paths = random.Random(0).sample(readable_paths, min(MAX_REFERENCE_IMAGES, len(readable_paths)))
        image_sets = {variant: [self.store.directory / row.picture for row in successful_rows if row.picture]}
        if baselines:
            image_sets |= {
                f"{name} (photos of {variant})": baselines.get_image_paths(name, originals) for name in BASELINES
            }
        return {
            name: {
                "real photos": fid.compute_fid(self.fid_model, images, reference_paths),
                "originals": fid.compute_fid(self.fid_model, images, originals),
            }
            for name, images in image_sets.items()
        }

    def _iterate_gallery(self, rows: Sequence[GhostRow]) -> Iterator[tuple[str, list[report.Tile]]]:
        for row in rows:
            if row.picture and row.after:
                original = report.Tile("original", Path(row.image), row.before["caption"])
                output = report.Tile(row.variant, self.store.directory / row.picture, row.after["caption"], row.verdict)
                yield row.object, [original, output]


def _get_labels(trial: _Trial) -> dict[str, str]:
    """Return the row fields that are not part of its key, so that moving an image does not invalidate the row."""
    return {"image": str(trial.image_path.absolute()), "variant": trial.variant}
