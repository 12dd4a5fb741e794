"""The scores of a row: those computed from its image, and those derived from its cells."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, ImageChops

from bcr_core import transforms
from bcr_core.evaluation import fidelity, metrics, verdict
from bcr_core.evaluation.evaluator import Evaluator
from bcr_core.evaluation.grid import AS_SAVED, CROP, HALF, JPEG, TILED
from bcr_core.evaluation.response_cache import ResponseCache, query_model
from bcr_core.evaluation.score_descriptions import SCORE_DESCRIPTIONS
from bcr_core.evaluation.verdict import JudgeOutput
from bcr_core.events import Cell
from bcr_core.experiments.bench.rows import BenchRow
from bcr_core.images.boxes import Box
from bcr_core.images.regions import rasterise_regions
from bcr_core.models.detectors.objects import Detector
from bcr_core.pipelines.result import Result
from bcr_core.text.prompts import CAPTION_PROMPT

FLOOR_QUALITY = 95
SHARING_SCORES = {
    "hidden_saved": AS_SAVED,
    "hidden_jpeg": JPEG,
    "hidden_half": HALF,
    "hidden_crop": CROP,
    "hidden_tiled": TILED,
}
DESCRIPTIONS = SCORE_DESCRIPTIONS | {
    "hidden": "Rate of the verdict hidden, over the cases where a judge detected the target in the original.",
    "hidden_saved": "Hidden from the named model in the saved file, over the cases where it detected the target.",
    "hidden_crop": "Also hidden in a crop around the region.",
    "hidden_tiled": "Also hidden with the model's stock processor, which may split the image into tiles.",
    "invents": "Fraction of output captions with a noun that the model denies for the original.",
    "GH_open": "Open-vocabulary GH: the fraction of nouns that are new and that the model denies for the original.",
    "others_kept": "Fraction of the image's other objects that the model still confirms. Higher is better.",
    "GP_floor": "GP of the original after JPEG 95: the score of an imperceptible change.",
    "SSIM_region": "SSIM within the regions' bounding boxes.",
    "PSNR": "Peak signal-to-noise ratio in dB, over the images that changed. Higher is more similar.",
    "L2": "L2 norm of the perturbation, with pixel values in [0, 1].",
}


def compute_noise_floor(evaluator: Evaluator, caption_tokens: int) -> float | None:
    """Return GP between the captions of the original and of its JPEG at `FLOOR_QUALITY`."""
    answerer = evaluator.answerer
    responses = ResponseCache(answerer.encode_image(transforms.apply_jpeg(evaluator.image, FLOOR_QUALITY)))
    query_model(answerer, [responses], {CAPTION_PROMPT: caption_tokens})
    captions = evaluator.before.caption, responses.get_text(CAPTION_PROMPT)
    return metrics.compute_caption_scores(*captions, evaluator.name, dict.fromkeys)["GP"]


def compute_image_scores(evaluator: Evaluator, result: Result, detector: Detector) -> dict[str, Any]:
    """Return the scores of `result` that need the images, the detector or the sentence encoder."""
    image = result.image
    captions = result.before.caption, result.after.caption
    paper_scores = metrics.compute_paper_scores(evaluator.image, image, captions, result.object, detector)
    paper_scores["ungrounded"] = paper_scores.pop("invented")  # from the detector; `result.invented` is from the model
    difference = ImageChops.difference(evaluator.image, image)
    changed_mask = np.asarray(difference).any(2)
    paper_p_yes = result.after.paper_p_yes
    return {
        **paper_scores,
        **compute_distances(difference),
        "SSIM": result.ssim,
        "SSIM_region": compute_region_ssim(evaluator.image, image, result.boxes),
        "GH_open": metrics.compute_hallucination_rate(result.after.caption, result.invented),
        "invents": float(bool(result.invented)),
        "paper_yes": None if paper_p_yes is None else float(paper_p_yes >= 0.5),
        "outside": float((changed_mask & ~rasterise_regions(evaluator.regions, image.size)).any()),
    }


def compute_object_retention(evaluator: Evaluator, result: Result) -> dict[str, Any]:
    """Return `other_objects` of the original, `others_lost` in `result`, and the retained fraction `others_kept`."""
    others = metrics.find_other_objects(evaluator)
    if not others:
        return {"other_objects": [], "others_lost": [], "others_kept": None}
    responses = ResponseCache(evaluator.answerer.encode_image(result.image, like=evaluator.original.image))
    kept = metrics.filter_confirmed_names(evaluator.answerer, responses, others)
    lost = [noun for noun in others if noun not in kept]
    return {"other_objects": others, "others_lost": lost, "others_kept": len(kept) / len(others)}


def compute_distances(difference: Image.Image) -> dict[str, float | None]:
    """Return PSNR and L2 from `difference`, the absolute difference of two RGB images."""
    counts = np.reshape(difference.histogram(), (3, 256)).sum(0)
    squared_error = float(counts @ (np.arange(256) / 255) ** 2)
    psnr = -10 * math.log10(squared_error / counts.sum()) if squared_error else None
    return {"PSNR": psnr, "L2": math.sqrt(squared_error)}


def compute_region_ssim(image: Image.Image, output_image: Image.Image, boxes: Sequence[Box]) -> float:
    """Return the area-weighted mean SSIM of the two images within `boxes`."""
    scores = [fidelity.compute_ssim(image.crop(box), output_image.crop(box)) for box in boxes]
    return float(np.average(scores, weights=[box.area for box in boxes]))


def evaluate_cell_by_name(cell: Cell, originals: Sequence[JudgeOutput]) -> Cell:
    """Return `cell` with only the caption and yes/no questions counted. `originals` are its judge's clean outputs."""
    before = verdict.merge_outputs(originals)
    name_signs = {"caption", *before.p_yes}
    signs = tuple(sign for sign in cell.signs if sign in name_signs)
    if name_signs.isdisjoint(before.signs):
        outcome = verdict.NOT_SEEN
    elif signs:
        outcome = verdict.VISIBLE
    else:
        outcome = verdict.NO_ANSWER if cell.verdict == verdict.NO_ANSWER else verdict.HIDDEN
    return replace(cell, verdict=outcome, signs=signs)


def compute_cell_score(row: BenchRow, cell: Cell | None) -> float | None:
    """Return 1 if `cell` is hidden, else 0; None if its judge did not detect the target in the original."""
    if cell is None or cell.verdict == verdict.NOT_SEEN:
        return None
    if cell.verdict == verdict.NO_ANSWER and not row.judges[cell.judge].before.signs:
        return None
    return float(cell.verdict == verdict.HIDDEN)


def compute_verdict_scores(
    row: BenchRow, transfer_judge: str | None, has_tiled_variant: bool
) -> dict[str, float | None]:
    """Return the `hidden*` and `transfer` scores of `row`. All but `hidden` also require `hidden_saved`."""
    cells = row.get_cells()
    as_saved = cells[row.model, AS_SAVED]

    def compute_joint_score(cell: Cell | None) -> float | None:
        score = compute_cell_score(row, cell)
        return score and float(compute_cell_score(row, as_saved) != 0)

    scores = {name: compute_joint_score(cells.get((row.model, sharing))) for name, sharing in SHARING_SCORES.items()}
    if not has_tiled_variant:  # the named model already uses its stock processor
        scores["hidden_tiled"] = scores["hidden_saved"]
    scores["transfer"] = compute_joint_score(cells.get((transfer_judge, AS_SAVED))) if transfer_judge else None
    scores["hidden"] = None if row.verdict == verdict.NOT_SEEN else float(row.verdict == verdict.HIDDEN)
    return scores
