"""BCR+'s stopping rule and weights, on a tiny model whose answers are scripted."""

import numpy as np
import pytest
import torch

from bcr_core.attack.loop import run_attack
from bcr_core.errors import InputError
from bcr_core.evaluation.attributes import Noun, Text
from bcr_core.events import run_to_completion
from bcr_core.images.boxes import Box
from bcr_core.methods.bcr_plus import mining, validation
from bcr_core.methods.bcr_plus.losses import compute_token_gains
from bcr_core.methods.bcr_plus.objective import BcrPlus, build_language_components
from bcr_core.methods.bcr_plus.references import build_references
from bcr_core.methods.bcr_plus.validation import ValidationResult, Validator
from bcr_core.methods.bcr_plus.vocabulary import SceneVocabulary
from bcr_core.methods.configs.bcr_plus import MODEL_REACH, WIDE_REACH
from bcr_core.methods.settings import MethodOptions, check_weights_apply, parse_settings
from bcr_core.models.loading.catalogue import CATALOGUE
from tests.attack_inputs import make_attack_input
from tests.conftest import make_image

DETAILS = Noun("collar"), Text("REX 4471", "tag", 0.0)
ONE_STRICT_VALIDATION = {
    "validation.max_surprise": 99,
    "validation.strict_validation_count": 1,
    "validation.forced_validation_count": 1,
}


def script_answers(monkeypatch, text, says_yes=False, inventions=()):
    monkeypatch.setattr(SceneVocabulary, "find_inventions", lambda *_: set(inventions))
    monkeypatch.setattr(validation, "decode_generation", lambda *_: text)
    monkeypatch.setattr(
        Validator, "find_failed_questions", lambda self, _: [says_yes] * len(self.training_set.questions)
    )


def run_steps(load_tiny_model, steps=13, weights=None, **attributes):
    attack_input = make_attack_input(
        load_tiny_model("blip2-flan-t5-xl"), make_image(90, 60), [Box(20, 10, 60, 50)], **attributes
    )
    return list(
        run_attack(
            BcrPlus(
                attack_input,
                parse_settings(
                    attack_input.model.spec, options=MethodOptions(steps=steps, weights=weights, reach="model")
                ),
            )
        )
    )


@pytest.mark.parametrize(
    ("answer", "says_yes", "max_surprise", "attributes", "steps"),
    [
        ("A lawn.", False, 99, {"details": DETAILS}, 8),
        ("A lawn.", True, 99, {}, 13),
        ("A puppy.", False, 99, {}, 13),
        ("An animal.", False, 99, {}, 13),
        ("A collar.", False, 99, {"details": DETAILS}, 13),
        ("RX47", False, 99, {"details": DETAILS}, 13),
        ("A lawn.", False, 0, {}, 12),  # a surprising word fails only a strict validation
        ("A dog.", False, 99, {"has_others": True}, 8),
        ("A lawn.", False, 99, {"has_others": True}, 12),  # so does a caption that omits the other instances
    ],
)
def test_run_stops_once_nothing_leaks(load_tiny_model, monkeypatch, answer, says_yes, max_surprise, attributes, steps):
    script_answers(monkeypatch, answer, says_yes)
    weights = {"validation.max_surprise": max_surprise, "validation.strict_validation_count": 1}
    assert len(run_steps(load_tiny_model, weights=weights, **attributes)) == steps


def test_invention_fails_only_strict_validation(load_tiny_model, monkeypatch):
    script_answers(monkeypatch, "A tent.", inventions=["tent"])
    assert len(run_steps(load_tiny_model, weights=ONE_STRICT_VALIDATION)) == 12


def test_budget_grows_only_while_validation_fails(load_tiny_model, monkeypatch):
    attack_input = make_attack_input(load_tiny_model("llava-1.5-7b"), make_image(90, 60), [Box(20, 10, 60, 50)])
    schedule = {"initial_eps_fraction": 0.25, "eps_growth": 3, "first_validation_step": 2, "validation_interval": 2}
    weights = {f"schedule.{name}": value for name, value in schedule.items()}
    options = MethodOptions(reach="model", eps="8/255", steps=8, step_size=0.1, weights=weights)
    for failure_count, expected_levels in [(0, 2), (1, 6), (2, 8)]:
        results = iter([ValidationResult(False, 11)] * failure_count + [ValidationResult(True, 0)])
        monkeypatch.setattr(Validator, "validate", lambda *_, results=results: next(results))
        objective = BcrPlus(attack_input, parse_settings(attack_input.model.spec, options=options))
        image, _ = run_to_completion(run_attack(objective))
        assert np.abs(np.asarray(image, int) - attack_input.image).max() == expected_levels


def test_validation_fails_on_likely_banned_token(load_tiny_model, monkeypatch):
    script_answers(monkeypatch, "A lawn.")
    answer = validation.StudentAnswer
    monkeypatch.setattr(validation, "StudentAnswer", lambda turn, text, _: answer(turn, text, 0.3))
    assert len(run_steps(load_tiny_model, weights=ONE_STRICT_VALIDATION, details=DETAILS)) == 12


@pytest.mark.parametrize(
    ("details", "gain", "steps"),
    [(DETAILS, 1.0, 8), (DETAILS, 4.0, 12), ((Noun("collar"),), 4.0, 8), ((Noun("glasses"),), 4.0, 12)],
)
def test_validation_detects_text_and_glasses_from_forced_answers(load_tiny_model, monkeypatch, details, gain, steps):
    script_answers(monkeypatch, "A lawn.")
    monkeypatch.setattr(Validator, "compute_statement_gains", lambda self, image: [gain] * len(self.statements))
    assert len(run_steps(load_tiny_model, weights=ONE_STRICT_VALIDATION, details=details)) == steps


def test_validation_changes_nothing_until_its_result_is_mined(load_tiny_model, monkeypatch):
    script_answers(monkeypatch, "A puppy.")
    attack_input = make_attack_input(load_tiny_model("blip2-flan-t5-xl"), make_image(90, 60), [Box(20, 10, 60, 50)])
    language = build_language_components(
        attack_input, build_references(attack_input, MODEL_REACH.references), MODEL_REACH
    )
    result = language.validator.validate(attack_input.clean, 0)
    assert not result.passed
    assert (float(language.loss.word_weight), language.training_set.leaks) == (1, [])
    mining.raise_failed_weights(result, language.loss, MODEL_REACH.mining)
    mining.add_hard_examples(result, language.training_set, MODEL_REACH.mining)
    assert (float(language.loss.word_weight), len(language.training_set.leaks)) == (2.5, 2)


def test_token_gain_counts_only_tokens_unlikely_for_references():
    references = torch.tensor([[0.9, 0.1], [0.99, 0.01]]).log()
    student = torch.tensor([[0.99, 0.01], [0.5, 0.5]]).log()
    gains, mask = compute_token_gains(student, references, torch.tensor([0, 1]), -1.5, -6.0)
    assert mask.tolist() == [False, True]
    assert float(gains[1].exp()) == pytest.approx(50)


def test_nested_hyperparameter_changes_identity():
    spec = CATALOGUE["smolvlm-256m"]
    changed = parse_settings(spec, options=MethodOptions(weights=["ensemble.crops.jitter=0.1"]))
    assert changed.config.ensemble.crops.jitter == 0.1
    assert changed.config.schedule == WIDE_REACH.schedule
    assert changed.identity != parse_settings(spec).identity
    with pytest.raises(InputError, match="no effect with --reach model"):
        parse_settings(spec, options=MethodOptions(reach="model", weights=["ensemble.crops.jitter=0.1"]))
    with pytest.raises(InputError, match="schedule.validation_interval"):
        parse_settings(spec, options=MethodOptions(weights=["schedule.validation_interval=0"]))


def test_weights_scale_terms(load_tiny_model):
    default = run_steps(load_tiny_model, 2)
    changed = run_steps(load_tiny_model, 2, ["anchor=1", "caption_kl=0"])
    assert changed[0].terms["anchor"] == pytest.approx(2 * default[0].terms["anchor"])
    assert set(default[1].terms) - set(changed[1].terms) == {"caption_kl"}
    assert "anchor" not in run_steps(load_tiny_model, 1, ["anchor=0"])[0].terms


def test_weight_of_another_method_is_rejected():
    settings = parse_settings(CATALOGUE["smolvlm-256m"], "bcr-plus", MethodOptions(weights=["tv=0"]))
    with pytest.raises(InputError, match="belongs to the method bcr;"):
        check_weights_apply(["tv=0"], [settings])
