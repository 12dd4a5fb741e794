"""The plug-in interface, its `model` argument, and `--through`."""

import inspect
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx

from bcr_core import conceal, transforms
from bcr_core.attack.defense_transform import DefenseTransform
from bcr_core.attack.loop import run_attack
from bcr_core.attack.perturbation import Perturbation
from bcr_core.attack.settings import compute_step_size
from bcr_core.errors import InputError
from bcr_core.events import run_to_completion
from bcr_core.images.boxes import Box
from bcr_core.methods import pgd
from bcr_core.methods.function import FunctionAttack
from bcr_core.methods.registry import METHODS
from bcr_core.methods.settings import MethodOptions, parse_settings
from bcr_core.methods.white_box import WhiteBox
from bcr_core.models.answerer import Query
from bcr_core.models.inference.generation import AdapterAnswerer
from bcr_core.models.inference.tower import encode_image
from bcr_core.models.loading.catalogue import find_model
from bcr_core.text.prompts import CONFIRMING_QUESTION, format_prompt
from bcr_core.transforms.defences import parse_defence
from bcr_core.transforms.differentiable import to_tensor
from bcr_core.transforms.plugins import PluginError
from tests.attack_inputs import make_attack_input
from tests.conftest import FAMILIES, make_image

BOX = Box(40, 30, 100, 90)
QUESTION = format_prompt(CONFIRMING_QUESTION, "dog")
SPEC = find_model("smolvlm-256m-single")


@pytest.fixture
def attack_input(load_tiny_model):
    return make_attack_input(load_tiny_model("llava-1.5-7b"), make_image(160, 120), [BOX])


def run_method(attack_input, method, **options):
    settings = parse_settings(attack_input.model.spec, method, MethodOptions(reach="model", **options))
    return run_to_completion(run_attack(METHODS[method].load_implementation()(attack_input, settings)))


def compute_p_yes(attack_input, image):
    answerer = AdapterAnswerer(attack_input.model)
    return answerer.answer_queries([answerer.encode_image(image)], [Query(QUESTION)])[0][0].p_yes


@pytest.mark.parametrize("family", FAMILIES)
def test_white_box_returns_stock_tokens_and_gradient(load_tiny_model, family):
    attack_input = make_attack_input(load_tiny_model(family), make_image(160, 120), [BOX])
    model = WhiteBox(attack_input, parse_settings(attack_input.model.spec, "pgd"))
    x = to_tensor(attack_input.image).requires_grad_()
    assert torch.allclose(model.encode(x), attack_input.clean.tokens, atol=1e-3) and model.roi.any()
    log_odds = model.yes_log_odds(x)
    assert torch.autograd.grad(log_odds, x)[0].abs().max() > 0
    if not attack_input.model.thinks:  # Qwen's repetition penalty, which only decoding applies, moves P(yes) a little
        assert log_odds.sigmoid().item() == approx(compute_p_yes(attack_input, attack_input.image), abs=5e-3)


def test_white_box_encode_matches_stock_processor(attack_input):
    other = make_image(160, 120, seed=1)
    tokens = WhiteBox(attack_input, parse_settings(attack_input.model.spec, "pgd")).encode(to_tensor(other))
    expected = encode_image(attack_input.model, other).tokens
    assert (tokens - expected).norm() < 0.1 * (attack_input.clean.tokens - expected).norm()


def test_shortened_pgd_keeps_total_step_length(attack_input):
    change = np.abs(np.asarray(run_method(attack_input, "pgd", steps=4)[0], int) - attack_input.image)
    assert change.max() >= 40  # 20 steps of 2 levels


def test_pgd_lowers_p_yes_within_eps_and_box(attack_input):
    result, steps = run_method(attack_input, "pgd", steps=5, eps="4/255")
    change = np.abs(np.asarray(result, int) - attack_input.image)
    assert (steps, change.max(), change.sum()) == (5, 4, change[30:90, 40:100].sum())
    assert compute_p_yes(attack_input, result) < compute_p_yes(attack_input, attack_input.image) - 0.005
    assert len(inspect.getsource(pgd).splitlines()) < 30


@pytest.fixture
def run_plugin(tmp_path, always_yes_model):
    def run_source(source, **options):
        Path(tmp_path, "mine.py").write_text(source)
        method = f"{tmp_path}/mine.py:f"
        return conceal(
            make_image(160, 120), box=BOX, object="dog", model=always_yes_model, method=method, reach="model", **options
        )

    return run_source


def test_conceal_clips_plugin_output_to_eps_and_box(run_plugin):
    result = run_plugin("def f(photo, x):\n    return x * 0\n", eps="8/255")
    change = np.asarray(make_image(160, 120), int) - result.image
    assert (change.max(), change.sum(), result.steps) == (8, change[30:90, 40:100].sum(), 0)


def test_generator_plugin_emits_steps_until_limit(run_plugin):
    events = []
    source = "def f(photo, x):\n    while True:\n        x = x - 1 / 255\n        yield x\n"
    result = run_plugin(source, steps=3, on_event=events.append)
    assert (result.steps, result.eps_used) == (3, approx(3 / 255))
    assert [event.number for event in events if getattr(event, "number", 0)] == [1, 2, 3]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return x[0]", "its shape"),
        ("return x * 255", "from 0 to 1"),
        ("return x / 0 * 0", "from 0 to 1"),
        ("return x[:, :90]", "keep the size"),
        ("pass", "invalid image"),
    ],
)
def test_invalid_plugin_output_raises_with_cause(attack_input, tmp_path, body, cause):
    (tmp_path / "mine.py").write_text(f"def f(photo, x):\n    {body}\n")
    settings = parse_settings(attack_input.model.spec, f"{tmp_path}/mine.py:f", allow_plugin=True)
    with pytest.raises((InputError, PluginError), match=cause):
        run_to_completion(run_attack(FunctionAttack(attack_input, settings)))


def test_plugin_error_includes_line_number(run_plugin):
    with pytest.raises(InputError, match=r"ZeroDivisionError.* line 2 of mine\.py"):
        run_plugin("def f(photo):\n    return 1 / 0\n")


def test_parse_settings_executes_plugin_only_if_allowed(tmp_path):
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\nf = print\n")
    with pytest.raises(InputError, match="Unknown method"):
        parse_settings(SPEC, f"{tmp_path}/mine.py:f")
    assert not (tmp_path / "ran").exists()
    settings = parse_settings(SPEC, f"{tmp_path}/mine.py:f", allow_plugin=True)
    before = settings.identity
    (tmp_path / "mine.py").write_text("f = repr\n")
    assert settings.identity != before


@pytest.mark.parametrize("size", [(160, 120), (80, 60)])
@pytest.mark.parametrize("name", ["jpeg:30", "blur:2", "resize:0.25", "crop:0.8", "mine.py:f"])
def test_defense_transform_approximates_defence(name, size, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text("def f(photo):\n    return photo.point(lambda level: level // 64 * 64)\n")
    perturbation = Perturbation(make_image(160, 120), [BOX], 0.2, size, torch.device("cpu"))
    noise = torch.rand(perturbation.clean.shape, generator=torch.Generator().manual_seed(0)) - 0.5
    x = perturbation.quantise_image(perturbation.project_image(perturbation.clean + noise)).requires_grad_()
    expected = perturbation.crop_to_tensor(parse_defence(name).apply(perturbation.render_image(x)).resize((160, 120)))
    simulated = DefenseTransform(name, perturbation, seed=0)(x)
    if size == (160, 120):
        assert (simulated - expected).abs().mean() < 0.35 * (x - expected).abs().mean()
    assert (simulated - expected).abs().mean() < (x - expected).abs().mean()
    assert torch.autograd.grad(simulated.sum(), x)[0].abs().max() > 0


def test_defense_transform_resamples_noise_per_step():
    perturbation = Perturbation(make_image(160, 120), [Box(0, 0, 160, 120)], 0.2, (160, 120), torch.device("cpu"))
    through = DefenseTransform("noise:8", perturbation, seed=0)
    first, second = through(perturbation.clean), through(perturbation.clean)
    expected = to_tensor(transforms.apply_noise(perturbation.source_image, 8))
    assert (first - second).std() > 8 / 255 and (first - expected).std() > 8 / 255


def test_through_lowers_p_yes_after_defence(attack_input):
    baseline, through = (run_method(attack_input, "pgd", steps=8, through=defence)[0] for defence in (None, "blur:3"))
    assert compute_p_yes(attack_input, transforms.apply_blur(through, 3)) < compute_p_yes(
        attack_input, transforms.apply_blur(baseline, 3)
    )


@pytest.mark.parametrize("method", ["bcr", "bcr-plus"])
def test_through_changes_gradient_but_is_not_applied_to_output(attack_input, method):
    baseline, through = (
        np.asarray(run_method(attack_input, method, steps=2, through=defence)[0], int) for defence in (None, "blur:3")
    )
    assert np.abs(baseline - through).mean() > 0.1
    assert np.abs(np.diff(through[35:85, 45:95], axis=0)).mean() > 3  # the high-frequency noise, which the blur removes


def test_bcr_default_layers_depend_on_model():
    assert parse_settings(SPEC, "bcr").config.layers == (5, 6, 7, 8)
    assert parse_settings(SPEC, "bcr", MethodOptions(layers="late")).config.layers == (9, 10, 11, 12)
    assert parse_settings(find_model("llava-1.5-7b"), "bcr").config.layers == (21, 22, 23, 24)


def test_compute_step_size_scales_shortened_run_unless_explicit():
    assert compute_step_size(parse_settings(SPEC, "vip"), 1.0) == approx(2.7e-4)
    assert compute_step_size(parse_settings(SPEC, "vip", MethodOptions(steps=100)), 1.0) == approx(2.7e-3)
    assert compute_step_size(parse_settings(SPEC, "prm", MethodOptions(seconds=50)), 2.0) == approx(0.02)
    assert compute_step_size(parse_settings(SPEC, "prm", MethodOptions(steps=1)), 1.0) == approx(0.05)
    assert compute_step_size(parse_settings(SPEC, "vip", MethodOptions(steps=100, step_size=0.001)), 1.0) == 0.001
