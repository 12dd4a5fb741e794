"""Apply each target's action: cover first, then perturb, then judge the saved bytes. Covering imports no torch."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from bcr_core.evaluation import verdict
from bcr_core.evaluation.verdict import JudgeOutput
from bcr_core.events import CellJudged, EventGenerator, Status
from bcr_core.images.output import COVER_QUALITIES, PERTURBATION_QUALITIES, OutputOptions
from bcr_core.images.regions import Target
from bcr_core.methods.settings import Settings
from bcr_core.models.backends.judges import JudgeSpec
from bcr_core.models.loading.catalogue import ModelSpec
from bcr_core.pipelines.result import Result

NO_MODEL = "none"  # `Result.model` if no target is perturbed
COVER_METHOD = "cover"  # `Result.method` if no target is perturbed
SSIM_SIDE = 512  # the SSIM of a file with covers is computed on copies reduced to about this longer side


@dataclass(frozen=True)
class PerturbationOptions:
    """The options for the targets whose action is "perturb"."""

    spec: ModelSpec
    settings: Settings
    prompts: Sequence[str] = ()
    judges: Sequence[JudgeSpec] = ()
    cover: bool = False  # whether to cover a target that the perturbation does not hide


def conceal_targets(
    image: Image.Image,
    targets: Sequence[Target],
    output: OutputOptions,
    perturbation: PerturbationOptions | None = None,
    detector: str | None = None,
) -> EventGenerator[Result]:
    """Return the judged file, with its boxes in pixels of that file. `perturbation` is needed only to perturb.

    A target without regions is one that was searched for and not found. If all are, the verdict is `not seen`.
    """
    from bcr_core.images.covers import cover_targets  # imports cv2

    started = time.perf_counter()
    resized = output.resize_image(image)
    missing_names = [target.name for target in targets if target.name and not target.regions]
    targets = [target.rescale(image.size, resized.size) for target in targets if target.regions]
    covered = cover_targets(resized, targets)
    if perturbed_targets := [target for target in targets if target.action == "perturb"]:
        assert perturbation
        result = yield from _perturb_targets(covered, perturbed_targets, output, perturbation, detector)
    else:
        data, _ = output.encode_image(covered, COVER_QUALITIES)
        result = build_unperturbed_result(data, time.perf_counter() - started)
    if missing_names:
        result.note = f"{result.note} No {' and no '.join(missing_names)} was found.".strip()
    return (yield from add_covered_targets(result, resized, targets, detector))


def _perturb_targets(
    image: Image.Image,
    targets: Sequence[Target],
    output: OutputOptions,
    options: PerturbationOptions,
    detector: str | None,
) -> EventGenerator[Result]:
    from bcr_core.pipelines import conceal  # imports torch

    quality = output.encode_image(image, PERTURBATION_QUALITIES)[1] if output.max_bytes else output.quality
    prepared = yield from conceal.prepare_image(options.spec, image, targets, options.prompts, detector)
    job = conceal.run_method(prepared, options.settings, output.format, options.judges, options.cover, quality)
    return (yield from job)


def build_unperturbed_result(data: bytes, seconds: float = 0.0) -> Result:
    """Return a result without targets for the file `data`, which no model has seen."""
    no_output = JudgeOutput(caption="", names_object=False, p_yes={}, paper_p_yes=None)
    return Result(
        verdict=verdict.NOT_SEEN,
        model=NO_MODEL,
        method=COVER_METHOD,
        object="",
        boxes=[],
        others=[],
        eps=0,
        eps_used=0,
        steps=0,
        seed=0,
        seconds=seconds,
        ssim=1,
        before=no_output,
        after=no_output,
        data=data,
    )


def add_covered_targets(
    result: Result, image: Image.Image, targets: Sequence[Target], detector: str | None = None
) -> EventGenerator[Result]:
    """Return `result` with the verdicts on those `targets` whose action is "cover", checked on `result.data`.

    `image` is the uncovered original, and `result.targets` must correspond to the other `targets`, in order.
    """
    from bcr_core.evaluation import fidelity  # imports cv2
    from bcr_core.pipelines.cover_check import check_cover

    covered_targets = [target for target in targets if target.action == "cover"]
    if not covered_targets:
        return result
    yield Status("Checking the covers")
    started = time.perf_counter()
    saved = result.image
    checks = [check_cover(saved, target, detector) for target in covered_targets]
    cells = list(dict.fromkeys(cell for check in checks for cell in check.cells))
    for cell in cells:
        yield CellJudged(f"{cell.judge}, {cell.sharing}: {cell.verdict}", cell=cell)
    remaining = {"cover": (check.result for check in checks), "perturb": iter(result.targets)}
    target_results = [next(remaining[target.action]) for target in targets]
    factor = math.ceil(max(image.size) / SSIM_SIDE)
    fields = {
        "verdict": verdict.get_worst_verdict(target.verdict for target in target_results),
        "targets": target_results,
        "object": " and ".join(target.object for target in target_results),
        "boxes": [box for target in target_results for box in target.boxes],
        "leaks": list(dict.fromkeys(leak for target in target_results for leak in target.leaks)),
        "evidence": [*result.evidence, *(evidence for check in checks for evidence in check.evidence)],
        "grid": [*result.grid, *cells],
        "note": " ".join(dict.fromkeys(filter(None, [result.note, *(check.note for check in checks)]))),
        "eps_used": fidelity.compute_linf_distance(image, saved),
        "ssim": fidelity.compute_ssim(image.reduce(factor), saved.reduce(factor)),
        "seconds": result.seconds + time.perf_counter() - started,
    }
    return result.model_copy(update=fields)
