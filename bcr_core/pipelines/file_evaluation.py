"""Builds a saved file's result: the grid, each target's verdict, the evidence and the hallucinations."""

import time
from collections.abc import Collection, Sequence

from bcr_core.evaluation import fidelity, verdict
from bcr_core.evaluation.evaluator import Evaluator
from bcr_core.evaluation.grid import AS_SAVED, CellOutputs, Judge
from bcr_core.evaluation.hallucinations import find_hallucinations
from bcr_core.evaluation.text_grid import BARCODES, OCR
from bcr_core.events import CellJudged, EventGenerator, Status
from bcr_core.images import io as image_io
from bcr_core.methods.settings import Settings
from bcr_core.models.backends.endpoint import EndpointAnswerer
from bcr_core.pipelines.result import Edit, JudgeResult, PromptResult, Result, TargetResult
from bcr_core.text.prompts import LIST_PROMPTS

COVERING_METHOD = "mask"
REPAINTING_METHODS = ("blur", "inpaint")


def evaluate_file(
    evaluator: Evaluator,
    all_judges: Sequence[Judge],
    settings: Settings,
    data: bytes,
    steps: int,
    started: float,
    covered: Collection[int] = (),
) -> EventGenerator[Result]:
    """Return the result for the bytes `data`, decoded again and passed through each judge's stock processor.

    The result's seconds are the evaluator's plus those since `started`. `covered` holds the covered targets' indices.
    """
    saved = image_io.decode_image(data)
    indices = range(len(evaluator.targets))
    if settings.method == COVERING_METHOD:
        covered = indices
    cells: list[CellOutputs] = []
    for judge in all_judges:
        yield Status(f"Asking {judge.answerer.id}")
        cells += yield from _report_cells(evaluator.grid.evaluate_image(judge, saved, covered))
    yield Status("Checking for readable text and barcodes")
    cells += yield from _report_cells(evaluator.text_grid.evaluate_image(saved, covered))
    is_unchanged = not covered and (
        settings.method == "none" or saved == evaluator.image or _is_skipped(settings, steps)
    )
    edit: Edit = "none" if is_unchanged else "repaint" if settings.method in REPAINTING_METHODS else "perturbation"
    targets = [_build_target_result(evaluator, index, cells, index in covered, edit) for index in indices]
    judge_names = dict.fromkeys(cell.judge for cell in cells)
    judges = {name: _build_judge_result([cell for cell in cells if cell.judge == name]) for name in judge_names}
    for judge in all_judges:
        if AS_SAVED in judge.transforms:
            judges[judge.name].invented = _find_inventions(evaluator, judge, judges[judge.name].after.caption)
        if isinstance(judge.answerer, EndpointAnswerer):
            upload_size = judge.answerer.get_upload_size(saved.size)
            judges[judge.name].image_size = None if upload_size == saved.size else upload_size
    model_result = judges[all_judges[0].name]
    outcomes = [cell.outcomes[index] for index in indices for cell in cells]
    return Result(
        verdict=verdict.get_worst_verdict(target.verdict for target in targets),
        model=evaluator.model.spec.id,
        method=settings.method,
        object=" and ".join(target.object for target in targets),
        boxes=evaluator.boxes,
        others=[box for target in targets for box in target.others],
        eps=settings.eps,
        eps_used=fidelity.compute_linf_distance(evaluator.image, saved),
        steps=steps,
        seed=settings.seed,
        ssim=fidelity.compute_ssim(evaluator.image, saved),
        before=model_result.before,
        after=model_result.after,
        data=data,
        note=evaluator.note,
        reach=settings.reach,
        targets=targets,
        judges=judges,
        grid=[target_verdict.cell for target_verdict in cells],
        prompts=[_build_prompt_result(evaluator, prompt, model_result, covered) for prompt in evaluator.prompts],
        leaks=list(dict.fromkeys(leak for target in targets for leak in target.leaks)),
        invented=model_result.invented,
        evidence=[item for outcome in outcomes for item in outcome.evidence],
        inferred=[item for outcome in outcomes for item in outcome.inferred],
        seconds=evaluator.seconds + time.perf_counter() - started,
    )


def _find_inventions(evaluator: Evaluator, judge: Judge, caption: str) -> list[str]:
    """Return the objects of the judge's `caption` of the saved file that it denies of the original."""
    (original,) = evaluator.grid.originals[judge.answerer.id, AS_SAVED]
    descriptions = original.get_texts(verdict.CAPTION | LIST_PROMPTS).values()
    names = [target.label for target in evaluator.attributes]
    return find_hallucinations(judge.answerer, original, caption, [*descriptions, *names])


def _is_skipped(settings: Settings, steps: int) -> bool:
    """Return whether an optimising method took no step, so that the file differs only by its encoding."""
    return bool(settings.steps) and not steps


def _report_cells(cells: list[CellOutputs]) -> EventGenerator[list[CellOutputs]]:
    for outputs in cells:
        yield CellJudged(f"{outputs.judge}, {outputs.sharing}: {outputs.cell.verdict}", cell=outputs.cell)
    return cells


def _decide_target(cells: Sequence[CellOutputs], index: int, covered: bool) -> str:
    verdicts = [cell.verdicts[index] for cell in cells]
    if covered:  # only a barcode that extends beyond the regions can still be visible
        return verdict.PARTLY if {verdict.VISIBLE, verdict.PARTLY}.intersection(verdicts) else verdict.HIDDEN
    if not any(cell.before[index].signs for cell in cells):
        return verdict.NOT_SEEN
    return verdict.aggregate_verdicts(verdicts)


def _build_target_result(
    evaluator: Evaluator, index: int, cells: Sequence[CellOutputs], covered: bool, edit: Edit
) -> TargetResult:
    attributes = evaluator.attributes[index]
    final_verdict = _decide_target(cells, index, covered)
    failed = [cell.outcomes[index] for cell in cells if cell.verdicts[index] in (verdict.PARTLY, verdict.VISIBLE)]
    revealed = [item.reveals for failure in failed for item in failure.evidence]
    is_named = attributes.label in revealed and not attributes.has_others
    leaks = [attributes.label] * is_named + [leak for leak in revealed if leak != attributes.label]
    is_uninformative = final_verdict == verdict.NOT_SEEN and any(cell.before[index].signs for cell in cells)
    texts = evaluator.text_grid.get_texts(index, [OCR])
    payloads = evaluator.text_grid.get_texts(index, [BARCODES])
    return TargetResult(
        object=attributes.name or ("barcode" if payloads else "text" if texts else attributes.label),
        verdict=final_verdict,
        boxes=list(attributes.boxes),
        details=list(dict.fromkeys([*map(str, attributes.details), *texts, *payloads])),
        leaks=list(dict.fromkeys(leaks)),
        others=[] if final_verdict in (verdict.HIDDEN, verdict.NOT_SEEN) and not covered else list(attributes.others),
        covered=covered,
        named_by_model=evaluator.targets[index].name is None,
        edit=edit,
        is_text=index in evaluator.text_grid.text_indices,
        is_person=attributes.has_person,
        is_inferred=any(cell.outcomes[index].inferred for cell in cells) or is_uninformative,
    )


def _build_judge_result(cells: Sequence[CellOutputs]) -> JudgeResult:
    """Return one judge's result. The first of `cells` is for the file as saved."""
    by_target = zip(*(cell.verdicts for cell in cells), strict=True)
    seen = [
        target_verdict
        for target_verdict in map(verdict.aggregate_verdicts, by_target)
        if target_verdict != verdict.NOT_SEEN
    ]
    is_silent = all(target_verdict == verdict.NO_ANSWER for cell in cells for target_verdict in cell.verdicts)
    final_verdict = verdict.NO_ANSWER if is_silent else verdict.get_worst_verdict(seen or [verdict.NOT_SEEN])
    return JudgeResult(
        before=verdict.merge_outputs(cells[0].before),
        after=verdict.merge_outputs(cells[0].after),
        verdict=final_verdict,
    )


def _build_prompt_result(
    evaluator: Evaluator, prompt: str, model_result: JudgeResult, covered: Collection[int]
) -> PromptResult:
    before = model_result.before.answers.get(prompt, model_result.before.caption)  # `prompt` may be the caption prompt
    after = model_result.after.answers.get(prompt, model_result.after.caption)
    uncovered = [attributes for index, attributes in enumerate(evaluator.attributes) if index not in covered]
    details = [detail for attributes in uncovered for detail in attributes.details]
    leaked = any(detail.is_leaked(prompt, after) for detail in details)
    return PromptResult(prompt=prompt, before=before, after=after, leaked=leaked)
