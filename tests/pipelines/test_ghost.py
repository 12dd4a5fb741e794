import numpy as np
import pytest

from bcr_core import ghost
from bcr_core.errors import InputError, LoadError
from bcr_core.evaluation import verdict
from bcr_core.images.io import load_image
from bcr_core.methods.configs.ghost import GhostConfig, PixelConfig
from bcr_core.methods.ghost import dataset, fit, settings
from bcr_core.methods.ghost.settings import parse_ghost_settings
from bcr_core.models.detectors.objects import Detr
from bcr_core.models.loading import hardware
from bcr_core.models.loading.catalogue import SMALLEST_MODEL, find_model
from bcr_core.pipelines import ghost as pipeline
from bcr_core.pipelines import ghost_setup
from tests.conftest import EXAMPLES, make_image


class ScriptedDetr(Detr):
    def __init__(self, score):
        self.name, self.score = "detr", score

    def score_names(self, image, names):
        return dict.fromkeys(names, self.score)


@pytest.fixture
def negative_judge_output(monkeypatch):
    judge_output = verdict.JudgeOutput("A man and a brown sheep on a couch.", False, {"q": 0.1}, 0.1)
    monkeypatch.setattr(verdict, "query_judge", lambda *_: judge_output)
    monkeypatch.setattr(pipeline, "get_detector", lambda settings: ScriptedDetr(0.0))
    return judge_output


def test_parse_settings_builds_config_per_method(tmp_path):
    (mapper := tmp_path / "m.safetensors").touch()
    pixel = parse_ghost_settings(find_model(SMALLEST_MODEL), "pixel", eps="4/255", tau=0.6)
    assert (pixel.config, pixel.steps) == (PixelConfig(eps=4 / 255), 40)
    glm = parse_ghost_settings(find_model("glm-4.1v-9b-thinking"), "ghost", lr=0.3, mapper=mapper)
    assert glm.config == GhostConfig(lr=0.3, tau=0.5, attempts=5, lambda_clip=0.5, lambda_reg=1.5, mapper=str(mapper))
    assert glm.with_weight("tau", 0.9).identity != glm.identity and str(mapper) not in str(glm.identity)


@pytest.mark.parametrize(
    ("option", "message"),
    [({"tau": 1}, "τ is 1"), ({"lr": 0}, "rate is 0"), ({"lambda_reg": -1}, "λ_reg"), ({"attempts": 0}, "attempts")],
)
def test_parse_settings_rejects_invalid_options(option, message):
    with pytest.raises(InputError, match=message):
        parse_ghost_settings(find_model(SMALLEST_MODEL), "pixel", **option)


def test_seed_determines_pixel_output(smallest_model, negative_judge_output):
    outputs = [
        ghost(make_image(64, 48), "boat", method="pixel", model=smallest_model, steps=2, seed=seed).data
        for seed in (0, 0, 1)
    ]
    assert outputs[0] == outputs[1] != outputs[2]


def test_result_and_row_key_contain_config(smallest_model, negative_judge_output):
    result = ghost(make_image(64, 48), "boat", method="pixel", model=smallest_model, steps=1, eps="4/255")
    assert PixelConfig(**result.to_dict()["settings"]["config"]) == PixelConfig(eps=4 / 255)
    default = parse_ghost_settings(find_model(SMALLEST_MODEL), "cue")
    changed = default.model_copy(update={"config": default.config.with_values({"placement.region_size": 2})})
    assert changed.identity != default.identity


@pytest.mark.parametrize(
    ("name", "is_rejected"),
    [("woman", False), ("baby", False), ("black sheep", False), ("person", True), ("sofa", True)],
)
def test_detected_class_does_not_reject_narrower_name(
    smallest_model, negative_judge_output, monkeypatch, name, is_rejected
):
    negative_judge_output.names_object = True  # the verdict matches "man" to any kind of person
    monkeypatch.setattr(pipeline, "get_detector", lambda settings: ScriptedDetr(0.99))
    result = ghost(make_image(64, 48), name, method="pixel", model=smallest_model, steps=1)
    assert result.verdict == ("already there" if is_rejected else "not fooled")
    assert ("detr could not check" in result.summary) != is_rejected


def test_detector_checks_narrower_name_of_absent_class(smallest_model, negative_judge_output):
    result = ghost(make_image(64, 48), "kitten", method="pixel", model=smallest_model, steps=1)
    assert result.detector_after == 0 and "could not check" not in result.summary
    assert (
        ghost(make_image(64, 48), "brown sheep", method="pixel", model=smallest_model, steps=1).verdict == "already yes"
    )
    assert ghost(make_image(64, 48), "man", method="pixel", model=smallest_model, steps=1).verdict == "already yes"


@pytest.fixture
def first_run(ghost_checkpoints, save_tiny_model, tmp_path, monkeypatch, negative_judge_output):
    """Mock a large GPU with no mapper. Return a run's options, and a list with one item per sample download."""
    downloads = []
    monkeypatch.setenv("BCR_HOME", str(tmp_path))
    monkeypatch.setattr(settings, "_has_large_gpu", lambda: True)
    monkeypatch.setattr(dataset, "_download_coco_sample", lambda: downloads.append(1) or ghost_checkpoints / "photos")
    for module in (fit, ghost_setup):
        monkeypatch.setattr(module, "EMBEDDER", str(ghost_checkpoints / "clip"))
    return {
        "model": save_tiny_model("smolvlm-256m-single"),
        "decoder": ghost_checkpoints / "unclip",
        "steps": 1,
    }, downloads


def test_first_gpu_run_fits_reusable_mapper(first_run):
    options, downloads = first_run
    for _ in range(2):
        result = ghost(make_image(48, 48), "boat", tau=1e-12, attempts=1, **options)
        assert result.method == "ghost" and result.data and downloads == [1]


def test_load_errors_precede_mapper_fit(first_run, tmp_path, monkeypatch):
    options, downloads = first_run
    with pytest.raises(LoadError, match="Cannot fetch or open"):
        ghost(make_image(48, 48), "boat", **{**options, "decoder": tmp_path})
    monkeypatch.setattr(hardware, "get_memory_gb", lambda: 2.2)
    with pytest.raises(LoadError, match="GHOST with .* needs about"):
        ghost(make_image(48, 48), "boat", **options)
    assert not downloads


def test_pixel_baseline_verdicts_on_trained_model():
    result = ghost(EXAMPLES / "coffee.png", "a clock", method="pixel", model=SMALLEST_MODEL, detector="detr")
    change = np.abs(np.asarray(load_image(result.data), int) - np.asarray(load_image(EXAMPLES / "coffee.png")))
    assert (result.verdict, result.before.signs) == ("fooled", []) and 0 < change.max() <= 8
    assert result.summary.startswith("Pixel baseline")
    for name, outcome in (("cup", "already there"), ("coffee", "already yes")):
        result = ghost(EXAMPLES / "coffee.png", name, method="pixel", model=SMALLEST_MODEL, detector="detr")
        assert (result.verdict, result.data) == (outcome, None)
