"""BCR+ with wide reach, on tiny random models."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from bcr_core import transforms
from bcr_core.attack.crop_surrogate import CropFeatures
from bcr_core.attack.gradients import normalise_gradient
from bcr_core.attack.graphs import CudaGraphRunner
from bcr_core.attack.loop import run_attack
from bcr_core.errors import InputError
from bcr_core.evaluation import fidelity
from bcr_core.events import run_to_completion
from bcr_core.images.boxes import Box
from bcr_core.images.regions import Mask, Target, rasterise_regions
from bcr_core.methods.bcr_plus.losses import SsimLoss, compute_feature_loss
from bcr_core.methods.bcr_plus.objective import BcrPlus
from bcr_core.methods.bcr_plus.validation import ValidationResult, Validator
from bcr_core.methods.settings import MethodOptions, parse_settings
from bcr_core.models.loading import hardware
from bcr_core.transforms.differentiable import to_tensor
from tests.attack.host_sync import OperatorRecorder
from tests.attack_inputs import make_attack_input, make_multi_target_input
from tests.conftest import make_image

BOX = Box(70, 40, 130, 100)
PASS = ValidationResult(True, 0.1)
FAIL = ValidationResult(False, 11.0)
FULL_PASS = [PASS] * 3  # as saved, at half size and after JPEG
EARLY_VALIDATION = {"schedule.first_validation_step": 2, "schedule.validation_interval": 3}
BATCHED = {
    f"ensemble.{device}.{name}": value
    for device in ("cpu", "gpu")
    for name, value in {"crops_per_step": 3, "encoders_per_step": 0, "bank_size": 4, "fills_per_crop": 2}.items()
}


@pytest.fixture(scope="module")
def model(load_tiny_model):
    return load_tiny_model("llava-1.5-7b")


@pytest.fixture(scope="module")
def attack_input(model):
    image = make_image(200, 150)
    image.paste(make_image(60, 60, seed=1), BOX)
    return make_attack_input(model, image, [BOX], "cat")


def build_objective(attack_input, **options):
    options = MethodOptions(surrogates=["dinov2-small"], **options)
    return BcrPlus(attack_input, parse_settings(attack_input.model.spec, options=options))


def run_objective(attack_input, **options):
    return run_to_completion(run_attack(build_objective(attack_input, **options)))


def script_validations(monkeypatch, *results, crop_failure_count=0):
    remaining = iter(results)
    crop_results = iter([True] * crop_failure_count)
    monkeypatch.setattr(Validator, "validate", lambda *_: next(remaining))
    monkeypatch.setattr(Validator, "is_named_in", lambda *_: next(crop_results, False))


def test_feature_loss_matches_hand_computation():
    clean = torch.tensor([[[1.0, 0.0], [5.0, 5.0]]])
    reference = torch.tensor([[[0.0, 1.0], [-5.0, 5.0]]])
    current = torch.stack([clean, reference, torch.tensor([[[-3.0, 4.0], [9.0, 9.0]]])])
    features = CropFeatures(current, clean[None], reference[None], roi=torch.tensor([[1.0, 0.0]]))
    losses = compute_feature_loss(features, overshoot=1.3, cosine_weight=0.3)
    assert losses.tolist() == pytest.approx([1.3 + 0.3, 0.3, 0.3 * (1 - 4 / 5)], abs=1e-4)


def test_ssim_loss_matches_reported_ssim():
    images = make_image(90, 70), make_image(90, 70, seed=1)
    clean, other = map(to_tensor, images)
    assert 1 - SsimLoss(clean)(other).mean() == pytest.approx(fidelity.compute_ssim(*images), abs=0.01)


def test_normalised_gradient_is_independent_of_loss_scale():
    x = torch.zeros(3, 2, 2, requires_grad=True)
    mask = torch.tensor([[True, True], [False, False]])
    (grad,) = torch.autograd.grad(1e4 * normalise_gradient(x, mask).sum(), x)
    torch.testing.assert_close(grad, mask.expand(3, 2, 2) / 6)


@pytest.mark.parametrize("chunk_size", [2, 3])
def test_batch_gradient_equals_mean_of_crop_gradients(attack_input, chunk_size):
    objective = build_objective(attack_input, weights=BATCHED)
    ensemble = objective.ensemble
    ensemble.chunk_size = chunk_size
    ensemble.sample_crops()
    x = objective.average.clone().requires_grad_()
    for surrogate in ensemble.surrogates:
        losses = [compute_feature_loss(surrogate.extract_features(x, slice(n, n + 1)), 1.3, 0.3) for n in range(3)]
        gradients = torch.stack([torch.autograd.grad(loss.sum(), x)[0] for loss in losses])
        loss, gradient = ensemble.compute_encoder_gradient(surrogate, x)
        assert float(loss) == pytest.approx(torch.cat(losses).mean().item(), rel=1e-2)
        assert (gradient - gradients.mean(0)).norm() < 0.02 * gradient.norm() < (gradient - gradients[0]).norm()


@pytest.mark.parametrize("simulation", ["none", "jpeg", "half", "error"])
def test_ensemble_step_never_synchronises_with_host(attack_input, simulation):
    objective = build_objective(attack_input, weights=BATCHED)
    x = objective.average.clone().requires_grad_()
    objective.prepare_step(x.detach(), 0)
    objective.ensemble.sharing.simulation = simulation
    objective.compute_losses(x)  # a graph is also captured after one plain step
    with OperatorRecorder() as recorder:
        sum(objective.compute_losses(x).values()).backward()
    assert x.grad.any() and not recorder.synchronising_names


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_replayed_ensemble_step_equals_plain_step(attack_input):
    objective = build_objective(attack_input, weights=BATCHED)

    def compute_gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(sum(objective.compute_losses(x).values()), x)[0]

    runner = CudaGraphRunner(compute_gradient)
    for step in range(16):
        objective.prepare_step(objective.average, step)
        replayed = runner(objective.phase, objective.average).flatten().clone()
        assert F.cosine_similarity(replayed, compute_gradient(objective.average).flatten(), 0, eps=0) > 0.99
    assert runner.captures and runner.failure is None


def test_every_encoder_moves_towards_reference_until_validation_passes(attack_input, monkeypatch):
    script_validations(monkeypatch, *FULL_PASS)
    objective = build_objective(attack_input, steps=30)
    initial = objective.average
    events = []
    result, steps = run_to_completion(run_attack(objective), events.append)
    assert steps == 18
    assert {"features", "ssim", "anchor", "hidden_state"} <= set(events[-1].terms)

    held_out = build_objective(attack_input, seed=1, weights=BATCHED).ensemble
    assert [surrogate.encoder.id for surrogate in held_out.surrogates] == [attack_input.model.spec.id, "dinov2-small"]
    held_out.sample_crops()
    final = objective.perturbation.crop_to_tensor(result).to(initial.device)
    for surrogate in held_out.surrogates:
        before, after = (held_out.compute_encoder_gradient(surrogate, x)[0] for x in (initial, final))
        assert after < before


def test_run_that_never_passes_keeps_best_checkpoint(attack_input, monkeypatch):
    script_validations(monkeypatch, ValidationResult(False, 0.1), FAIL)
    objective = build_objective(attack_input, steps=6, weights=EARLY_VALIDATION)
    checkpoints = []
    result, steps = run_to_completion(run_attack(objective), lambda _: checkpoints.append(objective.checkpoint))
    assert steps == 6
    assert result == objective.perturbation.render_image(checkpoints[2])
    assert result != objective.perturbation.render_image(objective.average)


@pytest.mark.parametrize(
    ("first_results", "crop_failure_count"), [([PASS, FAIL], 0), ([PASS, PASS, FAIL], 0), (FULL_PASS, 1)]
)
def test_failure_at_half_size_after_jpeg_or_on_crop_continues_run(
    attack_input, monkeypatch, first_results, crop_failure_count
):
    script_validations(monkeypatch, *first_results, *FULL_PASS, crop_failure_count=crop_failure_count)
    assert run_objective(attack_input, steps=12, weights=EARLY_VALIDATION)[1] == 5


def test_real_transform_reproduces_half_size_file(attack_input):
    objective = build_objective(attack_input)
    x, sharing = objective.average, objective.ensemble.sharing
    half_size = transforms.apply_resize(objective.perturbation.render_image(x), 0.5).resize(attack_input.image.size)
    sharing.select_real_transform(x, half_size)
    torch.testing.assert_close(sharing.apply_transform(x).cpu(), objective.perturbation.crop_to_tensor(half_size))


def test_seed_determines_image(attack_input):
    first, again, other = (run_objective(attack_input, steps=1, seed=seed)[0] for seed in (1, 1, 2))
    same_seed, other_seed = (np.abs(np.asarray(image, int) - np.asarray(first)).mean() for image in (again, other))
    assert other_seed > 0
    assert same_seed <= (other_seed / 4 if hardware.is_on_gpu() else 0)  # CUDA sums gradients in no fixed order


def test_ssim_weight_raises_ssim(attack_input, monkeypatch):
    script_validations(monkeypatch, FAIL, FAIL)
    low, high = (run_objective(attack_input, steps=6, weights={"ssim": weight})[0] for weight in (0, 0.3))
    assert fidelity.compute_ssim(attack_input.image, high) > fidelity.compute_ssim(attack_input.image, low)
    with pytest.raises(InputError, match="no effect"):
        parse_settings(attack_input.model.spec, options=MethodOptions(reach="model", weights={"ssim": 0}))


def test_large_grey_image_with_mask_and_box_keeps_bounds(model, monkeypatch):
    script_validations(monkeypatch, FAIL)
    image = make_image(2100, 1400).convert("L").convert("RGB")
    disc = Mask.from_pixels(np.hypot(*np.ogrid[-500:900, -800:1300]) < 200)
    targets = [Target("cat", (disc,)), Target("dog", (Box(1400, 900, 1600, 1100),))]
    objective = build_objective(make_multi_target_input(model, image, targets), steps=3, eps=0.1)
    assert objective.perturbation.size[0] < image.width
    change = np.asarray(run_to_completion(run_attack(objective))[0]).astype(int) - np.asarray(image)
    masks = [rasterise_regions(target.regions, image.size) for target in targets]
    assert all(change[mask].any() for mask in masks)
    assert not change[~(masks[0] | masks[1])].any()
    assert np.abs(change).max() <= 25 and (change == change[..., :1]).all()
