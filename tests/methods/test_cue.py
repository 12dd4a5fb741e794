import numpy as np
import pytest
import torch
from PIL import Image

from bcr_core import ghost, transforms
from bcr_core.attack.loop import run_attack
from bcr_core.errors import InputError
from bcr_core.evaluation import verdict
from bcr_core.events import Step, run_to_completion
from bcr_core.images.boxes import Box
from bcr_core.images.io import load_image
from bcr_core.methods.configs.ghost import CueConfig, PlacementConfig, SimilarityConfig
from bcr_core.methods.cue import objective, placement
from bcr_core.methods.cue.similarity import TextSimilarity
from bcr_core.methods.ghost import settings
from bcr_core.methods.ghost.ghost_input import GhostInput
from bcr_core.methods.ghost.settings import DESCRIPTIONS, GHOST_METHODS, parse_ghost_settings
from bcr_core.models.inference.tower import encode_image
from bcr_core.models.loading.catalogue import SMALLEST_MODEL, find_model
from bcr_core.pipelines import ghost as pipeline
from tests.conftest import FAMILIES, make_image
from tests.ghost_models import build_cue_overrides
from tests.model_overrides import override_models
from tests.pipelines.test_ghost import ScriptedDetr

REGION = Box(24, 16, 48, 32)


@pytest.fixture(scope="module", autouse=True)
def tiny_encoders():
    with override_models(build_cue_overrides()):
        yield


@pytest.fixture
def run_cue(smallest_model, monkeypatch):
    """Return a function that runs cue on an image, with a mocked victim that answers no."""
    monkeypatch.setattr(verdict, "query_judge", lambda *_: verdict.JudgeOutput("A field.", False, {"q": 0.1}, 0.1))
    monkeypatch.setattr(pipeline, "get_detector", lambda settings: ScriptedDetr(0.0))
    return lambda image, **options: load_image(ghost(image, "boat", method="cue", model=smallest_model, **options).data)


def build_cue(model, steps, **fields):
    image = make_image(96, 64)
    ghost_input = GhostInput(model, image, encode_image(model, image), "boat")
    return objective.Cue(
        ghost_input,
        REGION,
        TextSimilarity("boat", SimilarityConfig()),
        parse_ghost_settings(model.spec, "cue", steps=steps).loop,
        CueConfig(**fields),
    )


def test_parse_settings_defaults_to_cue_without_gpu(monkeypatch):
    monkeypatch.setattr(settings, "_has_large_gpu", lambda: False)
    default = parse_ghost_settings(find_model(SMALLEST_MODEL))
    assert (default.method, default.loop.eps) == ("cue", 24 / 255)
    assert default.loop.betas == CueConfig().betas
    assert parse_ghost_settings(find_model(SMALLEST_MODEL), "pixel").loop.eps == 8 / 255
    assert DESCRIPTIONS.keys() == GHOST_METHODS.keys()
    with pytest.raises(InputError, match="out of range"):
        parse_ghost_settings(find_model(SMALLEST_MODEL), eps=0)


@pytest.mark.parametrize("size", [(96, 64), (16, 16), (800, 16), (1600, 1200)])
def test_cue_perturbs_one_region_within_eps(run_cue, size):
    image = make_image(*size)
    change = np.abs(np.asarray(run_cue(image, steps=4, eps="9/255"), int) - np.asarray(image))
    rows, columns = np.nonzero(change.any(-1))
    assert change.max() == 9
    assert np.ptp(columns) <= size[0] * 3 / 8 and np.ptp(rows) <= size[1] * 3 / 8


def test_seed_determines_output(run_cue):
    first, repeated, other = (run_cue(make_image(96, 64), steps=2, seed=seed) for seed in (0, 0, 1))
    assert first == repeated != other


def test_propose_regions_avoids_overlap_and_salient_cells():
    saliency = torch.zeros(8, 8)
    saliency[3:5, 3:8] = 1
    covered = np.zeros((100, 200), int)
    for x0, y0, x1, y1 in placement.propose_regions(saliency, Box(60, 10, 140, 90), PlacementConfig()):
        covered[y0:y1, x0:x1] += 1
    assert covered.max() == 1 and covered.sum() == covered[10:90, 60:140].sum() >= 2 * 30 * 30
    assert not covered[40:60, 90:110].any()


def test_select_region_maximises_similarity(monkeypatch):
    class RedChannelSimilarity(TextSimilarity):
        def __call__(self, crop):
            return crop[0].mean()

    image = Image.new("RGB", (80, 80), "blue")
    image.paste("red", (30, 0, 60, 30))
    image.paste("red", (0, 50, 40, 80))  # equally red, but salient
    monkeypatch.setattr(placement, "compute_saliency", lambda *_: torch.arange(64.0).view(8, 8))
    assert placement.select_region(
        image, Box(0, 0, 80, 80), RedChannelSimilarity("boat", SimilarityConfig()), PlacementConfig()
    ) == Box(30, 0, 60, 30)


def test_attack_increases_similarity_and_margin(load_tiny_model):
    cue = build_cue(load_tiny_model("llava-1.5-7b"), steps=40, validation_threshold=2, first_validation_step=20)
    source_image = cue.perturbation.source_image
    result, _ = run_to_completion(run_attack(cue))

    def compute_scores(image):
        crop = placement._preprocess_crop(image.crop(REGION), cue.similarity.encoder)
        return float(cue.similarity(crop)), float(cue._compute_margins(encode_image(cue.model, image).tokens).mean())

    for before, after in zip(compute_scores(source_image), compute_scores(result), strict=True):
        assert after > before


def test_shared_copy_matches_downscaled_jpeg(load_tiny_model):
    cue = build_cue(load_tiny_model("smolvlm-256m-single"), steps=1)
    x = cue.perturbation.high.clone().requires_grad_()
    shared = transforms.apply_jpeg(transforms.apply_resize(cue.perturbation.render_image(x), 0.5))
    expected = cue.model.build_views(shared).pixels
    pixels = cue._preprocess_shared_copy(x)
    assert (pixels - expected).abs().mean() < 0.2 * (cue.surrogate.preprocess_image(x) - expected).abs().mean()
    assert torch.autograd.grad(pixels.sum(), x)[0].any()


def test_attack_stops_at_first_passed_validation(load_tiny_model):
    assert (
        run_to_completion(run_attack(build_cue(load_tiny_model("llava-1.5-7b"), steps=8, validation_threshold=0)))[1]
        == 6
    )


def test_exact_steps_follow_failed_validations(load_tiny_model):
    assert (
        run_to_completion(
            run_attack(build_cue(load_tiny_model("llava-1.5-7b"), steps=40, validation_threshold=2, yes_threshold=0))
        )[1]
        == 39
    )


@pytest.mark.parametrize("model_id", FAMILIES)
def test_attack_runs_victim_step_on_every_family(load_tiny_model, model_id):
    events = []
    run_to_completion(run_attack(build_cue(load_tiny_model(model_id), steps=5, validation_threshold=2)), events.append)
    assert [set(event.terms) for event in events if isinstance(event, Step)] == [{"name"}] * 4 + [{"name", "yes"}]
