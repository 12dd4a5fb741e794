from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from bcr_core.attack.graphs import CudaGraphRunner
from bcr_core.attack.loop import Objective, run_attack
from bcr_core.attack.perturbation import Perturbation
from bcr_core.attack.settings import LoopSettings
from bcr_core.attack.surrogate import Surrogate
from bcr_core.errors import ModelError
from bcr_core.evaluation.attributes import Noun, Text
from bcr_core.events import run_to_completion
from bcr_core.files import hash_values
from bcr_core.images.boxes import Box
from bcr_core.images.regions import rasterise_regions
from bcr_core.methods.bcr_plus.objective import BcrPlus
from bcr_core.methods.configs import PrmConfig
from bcr_core.methods.registry import METHODS
from bcr_core.methods.settings import MethodOptions, parse_settings
from bcr_core.models.inference import tower
from tests.attack.host_sync import OperatorRecorder
from tests.attack.test_perturbation import make_ellipse
from tests.attack_inputs import make_attack_input
from tests.conftest import FAMILIES, make_image

BOX = Box(40, 30, 100, 90)
ITERATIVE_METHODS = [name for name, method in METHODS.items() if method.steps]


@pytest.fixture
def attack_input(load_tiny_model):
    return make_attack_input(load_tiny_model("llava-1.5-7b"), make_image(160, 120), [BOX])


def run_method(attack_input, method, **options):
    settings = parse_settings(attack_input.model.spec, method, MethodOptions(reach="model", **options))
    return np.asarray(
        run_to_completion(run_attack(METHODS[method].load_implementation()(attack_input, settings)))[0], int
    )


@pytest.mark.parametrize(
    ("method", "whole_image", "changes_outside"),
    [("bcr", 0, 0), ("bcr-plus", 0, 0), ("bcr", 1, 1), ("bcr-plus", 1, 1), ("vip", 0, 1), ("prm", 0, 1)],
)
def test_method_respects_eps_and_mask(load_tiny_model, method, whole_image, changes_outside):
    mask = make_ellipse(BOX, (160, 120))
    attack_input = make_attack_input(load_tiny_model("llava-1.5-7b"), make_image(160, 120), [mask])
    change = np.abs(
        run_method(attack_input, method, eps="3/255", steps=3, step_size=0.02, whole_image=whole_image)
        - attack_input.image
    )
    assert change.max() == 3 and change[~rasterise_regions([mask], attack_input.image.size)].any() == changes_outside


def test_run_attack_minimises_losses_of_several_models(load_tiny_model):
    image, models = make_image(160, 120), [load_tiny_model("llava-1.5-7b"), load_tiny_model("blip2-flan-t5-xl")]
    perturbation = Perturbation(image, [BOX], 0.2, image.size, models[0].device)
    surrogates = [Surrogate(model, tower.encode_image(model, image), perturbation) for model in models]

    class NormObjective(Objective):
        def compute_losses(self, x):
            return {
                str(n): tower.compute_output_tokens(model, surrogate.clean.views, surrogate.preprocess_image(x))
                .square()
                .mean()
                .log()
                for n, (model, surrogate) in enumerate(zip(models, surrogates, strict=True))
            }

    first, *_, last = run_attack(
        NormObjective(perturbation, LoopSettings(method="two", eps=0.2, steps=6, step_size=0.02))
    )
    assert all(last.terms[name] < first.terms[name] for name in "01")


def test_bcr_plus_initial_image_fades_box_to_background(load_tiny_model):
    image = Image.new("RGB", (160, 120), (20, 128, 240))
    image.paste((240, 128, 20), BOX)
    attack_input = make_attack_input(load_tiny_model("llava-1.5-7b"), image, [BOX])
    objective = BcrPlus(
        attack_input, parse_settings(attack_input.model.spec, options=MethodOptions(eps="100/255", reach="model"))
    )
    assert objective.perturbation.render_image(objective.get_initial_image()).getpixel((70, 60)) == (
        220,
        128,
        40,
    )  # half of 40% of ε


def test_identity_changes_with_method_revision(attack_input, monkeypatch):
    settings = parse_settings(attack_input.model.spec)
    original_key = hash_values(settings.identity)
    monkeypatch.setitem(METHODS, "bcr-plus", replace(METHODS["bcr-plus"], revision=99))
    assert hash_values(settings.identity) != original_key


@pytest.mark.parametrize(
    ("method", "field", "value"),
    [
        ("bcr", "betas", (0.1, 0.1)),
        ("bcr", "restart_noise", 0.9),
        ("bcr", "max_scaled_step", 0.1),
        ("bcr", "oversampling", 0.2),
        ("prm", "config", PrmConfig(random_start=0.9)),
    ],
)
def test_loop_setting_changes_output_and_identity(attack_input, method, field, value):
    default = parse_settings(attack_input.model.spec, method, MethodOptions(steps=2, seed=1))
    changed = default.model_copy(update={field: value})
    objective_class = METHODS[method].load_implementation()
    images = [run_to_completion(run_attack(objective_class(attack_input, s)))[0] for s in (default, changed)]
    assert np.abs(np.asarray(images[0], int) - images[1]).mean() > 0.2
    assert hash_values(changed.identity) != hash_values(default.identity)


@pytest.mark.parametrize("method", ITERATIVE_METHODS)
def test_seed_determines_output(attack_input, method):
    a, b, c = (run_method(attack_input, method, steps=2, seed=seed) for seed in (1, 1, 2))
    assert np.abs(a - c).mean() > 0.2 and np.abs(a - b).mean() <= (
        0.05 if attack_input.model.device.type == "cuda" else 0
    )


@pytest.mark.parametrize("method", ["bcr", "vip", "bcr-plus"])
def test_method_accepts_single_token_box(load_tiny_model, method):
    attack_input = make_attack_input(load_tiny_model("llava-1.5-7b"), make_image(336, 336), [Box(30, 30, 40, 40)])
    assert attack_input.clean.views.get_roi_mask(attack_input.boxes).sum() == 1
    assert (run_method(attack_input, method, steps=2) != np.asarray(attack_input.image)).any()


def test_run_attack_raises_for_zero_gradient():
    class ConstantObjective(Objective):
        def compute_losses(self, x):
            return {"flat": (x * 0).sum()}

    perturbation = Perturbation(make_image(160, 120), [BOX], 0.2, (160, 120), torch.device("cpu"))
    with pytest.raises(ModelError, match="gradient of 0"):
        run_to_completion(
            run_attack(ConstantObjective(perturbation, LoopSettings(method="flat", eps=0.2, steps=1, step_size=0.1)))
        )


def make_detailed_attack_input(model):
    details = Noun("cat"), Text("AB12", "sign", 0.0)
    return make_attack_input(model, make_image(260, 70), [Box(110, 20, 150, 50)], details=details)


@pytest.mark.parametrize("family", FAMILIES)
def test_replayable_step_has_no_host_sync(load_tiny_model, family, monkeypatch):
    """A CUDA graph cannot capture a value read, a data-dependent shape or a host-to-device copy."""
    monkeypatch.setattr(Text, "is_nearly_leaked", lambda *_: True)
    attack_input = make_detailed_attack_input(load_tiny_model(family))
    objective = BcrPlus(attack_input, parse_settings(attack_input.model.spec, options=MethodOptions(reach="model")))
    x = objective.perturbation.clean.clone().requires_grad_()
    objective.prepare_step(x.detach(), 0)
    objective.prepare_step(x.detach(), 1)
    with OperatorRecorder() as recorder:
        terms = objective.compute_losses(x)
        sum(terms.values()).backward()
    host_syncs = recorder.synchronising_names
    assert set(terms) >= {"detail_penalty", "answer_margin"}
    assert "mm" in recorder.names and bool(host_syncs) != attack_input.model.replayable, host_syncs


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("family", FAMILIES)
def test_graph_steps_match_eager_steps(load_tiny_model, family, monkeypatch):
    if not load_tiny_model(family).replayable:
        pytest.skip("this family does not use CUDA graphs")
    runners = []

    class RecordedRunner(CudaGraphRunner):
        def __init__(self, function):
            super().__init__(function)
            runners.append(self)

    monkeypatch.setattr("bcr_core.attack.loop.CudaGraphRunner", RecordedRunner)
    attack_input, losses = make_detailed_attack_input(load_tiny_model(family)), []
    for replayable in (True, False):
        objective = BcrPlus(
            attack_input, parse_settings(attack_input.model.spec, options=MethodOptions(steps=12, reach="model"))
        )
        objective.replayable &= replayable
        losses.append([sum(step.terms.values()) for step in run_attack(objective)])
    (runner,) = runners
    assert runner.failure is None and runner.captures
    assert losses[0] == pytest.approx(losses[1], rel=0.05)
