"""Builds one benchmark row: a method's output image for a case, with its verdict and scores."""

import hashlib
import time
from contextlib import closing
from dataclasses import dataclass, replace

from bcr_core import files
from bcr_core.attack.loop import run_attack
from bcr_core.data.case import Case
from bcr_core.errors import InputError
from bcr_core.evaluation.evaluator import Evaluator
from bcr_core.evaluation.text_grid import TEXT_JUDGES
from bcr_core.events import Cell, EventGenerator, Status, Step, iterate_with_result
from bcr_core.experiments.bench import scores
from bcr_core.experiments.bench.methods import BenchMethod, DirectoryMethod, FunctionMethod
from bcr_core.experiments.bench.rows import BenchRow, serialise_attributes
from bcr_core.images import io as image_io
from bcr_core.methods.function import FunctionAttack
from bcr_core.methods.registry import find_method
from bcr_core.methods.settings import Settings
from bcr_core.models import model_cache
from bcr_core.models.detectors.objects import load_detector
from bcr_core.models.loading.catalogue import ModelSpec
from bcr_core.pipelines import conceal
from bcr_core.pipelines.judge_selection import load_judges
from bcr_core.pipelines.preparation import PreparedImage
from bcr_core.pipelines.result import Result
from bcr_core.runs.store import Store
from bcr_core.targets import resolve_targets
from bcr_core.text.prompts import CAPTION_PROMPT
from bcr_core.text.resources import load_resources


@dataclass(frozen=True)
class Trial:
    """One method, with one seed, on one case."""

    case: Case
    method: BenchMethod
    key: str
    title: str  # in progress messages

    @property
    def labels(self) -> dict[str, str]:
        """The row's label fields. They are not in `key`, so images can be moved and methods renamed."""
        return {"case": self.case.location, "image": str(self.case.image), "method": self.method.name}


class RowBuilder:
    """Builds rows. It caches the last case's `PreparedImage`, so pass trials grouped by case."""

    def __init__(self, spec: ModelSpec, detector: str, store: Store, caption_tokens: int) -> None:
        self.spec = spec
        self.detector = detector
        self.store = store
        self.caption_tokens = caption_tokens
        self._case: Case | None = None
        self._prepared: PreparedImage | None = None
        self._noise_floor: float | None = None
        self._warm_methods: set[str] = set()

    def load_models(self) -> EventGenerator[None]:
        """Load the models up front, so that no row's time includes loading and a load error ends the run early."""
        yield from model_cache.load_adapter_with_progress(self.spec)
        yield Status(f"Loading {self.detector}")
        load_detector(self.detector)
        load_resources()

    def get_prepared_image(self, case: Case) -> EventGenerator[PreparedImage]:
        """Return the `PreparedImage` of `case`, which all methods share."""
        if self._prepared is None or case is not self._case:
            self.release_prepared_image()
            image, target = case.load_inputs()
            targets = yield from resolve_targets([target], image)
            prepared = yield from conceal.prepare_image(self.spec, image, targets, detector=self.detector)
            prepared.evaluator.grid.prompts[CAPTION_PROMPT] = self.caption_tokens
            self._noise_floor = scores.compute_noise_floor(prepared.evaluator, self.caption_tokens)
            self._case = case
            self._prepared = prepared
        return self._prepared

    def release_prepared_image(self) -> None:
        """Drop the cached `PreparedImage`, and its reference to the model."""
        self._prepared = None

    def build_row(self, trial: Trial) -> EventGenerator[BenchRow]:
        """Run `trial`, save its output image and return its row."""
        prepared = yield from self.get_prepared_image(trial.case)
        last_step = None
        for item in iterate_with_result(self._compute_result(trial, prepared)):
            if isinstance(item, Result):
                result = item
            elif isinstance(item, Step):
                last_step = item
                yield replace(item, method=trial.title)
            else:
                yield replace(item, text=f"{trial.title}: {item.text}")
        yield Status(f"{trial.title}: Scoring")
        file_name = files.fit_name(trial.case.image.stem, f"-{trial.key[:8]}.png")
        relative_path = f"pictures/{files.slugify_text(trial.method.name)}/{file_name}"
        fields = result.to_dict() | trial.labels
        fields |= scores.compute_image_scores(prepared.evaluator, result, load_detector(self.detector))
        fields |= {
            "picture": relative_path,
            "GP_floor": self._noise_floor,
            "contents": serialise_attributes(prepared.evaluator.attributes),
        }
        fields["shortened"] = _is_shortened(trial.method, result.steps, last_step)
        fields |= scores.compute_object_retention(prepared.evaluator, result)
        fields["by_name"] = yield from _build_name_only_grid(prepared.evaluator, result)
        fields["picture_sha256"] = hashlib.sha256(result.data).hexdigest()
        row = BenchRow.model_validate(fields)
        files.write_atomically(self.store.directory / relative_path, result.data)
        return row

    def _compute_result(self, trial: Trial, prepared: PreparedImage) -> EventGenerator[Result]:
        method = trial.method
        if not isinstance(method, FunctionMethod | DirectoryMethod):
            yield from self._warm_up(prepared, method.settings)
            return (yield from conceal.run_method(prepared, method.settings))
        started = time.perf_counter()
        if isinstance(method, FunctionMethod):
            image, steps = yield from run_attack(
                FunctionAttack(prepared.attack_input, method.settings, method.plugin, clipped=False)
            )
        else:
            image, steps = method.load_output(trial.case), 0
        expected_size = prepared.evaluator.image.size
        if image.size != expected_size:
            raise InputError(f"The image of {method.name} has size {image.size}; it must be {expected_size}.")
        data = image_io.encode_image(image)
        return (yield from conceal.evaluate_external_file(prepared.evaluator, method.settings, data, steps, started))

    def _warm_up(self, prepared: PreparedImage, settings: Settings) -> EventGenerator[None]:
        """Run one untimed step before a method's first row, to load its models and kernels."""
        if not settings.steps or settings.method in self._warm_methods:
            return
        yield Status("Warming up")
        with closing(conceal.run_method(prepared, settings)) as events:
            has_stepped = any(isinstance(event, Step) and event.number for event in events)
        if has_stepped:
            self._warm_methods.add(settings.method)


def _is_shortened(method: BenchMethod, steps: int, last_step: Step | None) -> bool:
    """Return whether a step or time limit stopped a built-in method before its default step count."""
    settings = method.settings
    if not steps or last_step is None or isinstance(method, FunctionMethod):
        return False
    has_reached_limit = steps == settings.steps or last_step.seconds > settings.seconds
    return has_reached_limit and steps < find_method(settings.method, settings.reach).steps


def _build_name_only_grid(evaluator: Evaluator, result: Result) -> EventGenerator[list[Cell]]:
    """Return the cells of `result`, evaluated by name alone from the outputs cached in `evaluator`."""
    judges = yield from load_judges(evaluator, result.reach)
    originals = {
        (judge.name, sharing): outputs
        for judge in judges
        for sharing, outputs in evaluator.grid.evaluate_original(judge).items()
    }
    return [
        scores.evaluate_cell_by_name(cell, originals[cell.judge, cell.sharing])
        for cell in result.grid
        if cell.judge not in TEXT_JUDGES
    ]
