"""Selects the judges of a file, and the transforms that each one sees."""

from collections.abc import Sequence

from bcr_core.evaluation.evaluator import Evaluator
from bcr_core.evaluation.grid import AS_SAVED, TILED, Judge, get_default_transforms
from bcr_core.events import EventGenerator
from bcr_core.models.backends.judges import JudgeSpec
from bcr_core.models.loader import PRETRAINED_LOADER, ModelLoader
from bcr_core.models.loading.catalogue import CATALOGUE, SMALLEST_MODEL, ModelSpec

HELD_OUT_MODEL = "smolvlm-500m-single"


def get_held_out_judge(spec: ModelSpec) -> ModelSpec:
    """Return the model that judges a wide result and is held out from its optimisation."""
    default = CATALOGUE[HELD_OUT_MODEL]
    return CATALOGUE[SMALLEST_MODEL] if spec.repo == default.repo else default


def get_tiled_variant(spec: ModelSpec) -> ModelSpec | None:
    """Return the catalogue row with the same weights and the stock processor; None unless `spec` is single-view."""
    variants = (row for row in CATALOGUE.values() if row.repo == spec.repo and not row.processor)
    return next(variants, None) if spec.processor else None


def load_judges(
    evaluator: Evaluator, reach: str, extra: Sequence[JudgeSpec] = (), loader: ModelLoader = PRETRAINED_LOADER
) -> EventGenerator[list[Judge]]:
    """Return the named model, the judges that `reach` adds, and `extra`, which see only the file as saved."""
    spec = evaluator.model.spec
    transforms = get_default_transforms(evaluator.image) if reach == "wide" else (AS_SAVED,)
    judges = [Judge(spec.id, evaluator.answerer, transforms)]
    if reach == "wide":
        held_out = get_held_out_judge(spec)
        judges.append(Judge(held_out.id, (yield from loader.load_judge(held_out)), transforms, independent=True))
        if tiled_variant := get_tiled_variant(spec):
            judges.append(Judge(spec.id, (yield from loader.load_judge(tiled_variant)), (TILED,)))
    for judge in extra:
        if judge.id not in {loaded.name for loaded in judges}:
            is_held_out = getattr(judge, "repo", None) != spec.repo
            judges.append(Judge(judge.id, (yield from loader.load_judge(judge)), independent=is_held_out))
    return judges
