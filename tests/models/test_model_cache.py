import gc
import shutil
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from bcr_core import files
from bcr_core.errors import InputError, ModelError
from bcr_core.models import model_cache
from bcr_core.models.answerer import Answer, Query
from bcr_core.models.inference import generation
from bcr_core.models.loading import hardware
from bcr_core.models.loading.catalogue import CATALOGUE, find_model
from bcr_core.models.untrained import build_untrained_model
from tests.conftest import make_image


def test_presets_match_paper():
    assert CATALOGUE["llava-1.5-7b"].presets["late"] == (21, 22, 23, 24)
    assert CATALOGUE["instructblip-vicuna-7b"].presets == {
        "late": (22, 23, 24, 25),
        "middle": (18, 19, 20, 21),
        "early": (1, 2, 3, 4),
    }
    assert CATALOGUE["qwen2.5-vl-7b"].presets["late"] == (29, 30, 31, 32)


@pytest.mark.parametrize("entry", CATALOGUE.values(), ids=CATALOGUE)
def test_untrained_model_matches_published_size(entry):
    hf_model, _ = build_untrained_model(entry, torch.bfloat16, torch.device("meta"))
    assert hf_model.num_parameters() * 2 / 1e9 == pytest.approx(entry.gb, rel=0.04)


def test_find_model_reads_directory_config(smallest_model):
    spec = find_model(smallest_model)
    assert (spec.family, spec.depth, spec.presets["late"]) == ("llava", 3, (1, 2))


def test_find_model_rejects_unknown_model_and_family(tmp_path):
    with pytest.raises(InputError, match="Unknown model 'smol'"):
        find_model("smol")
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(ModelError, match="'bert'"):
        find_model(str(tmp_path))


def test_load_adapter_checks_memory_before_download(monkeypatch):
    monkeypatch.setattr(hardware, "get_memory_gb", lambda: 8)
    monkeypatch.setattr(model_cache, "read_weights", None)
    with pytest.raises(ModelError, match=r"llava-1.5-7b needs about \d+ GB.*smolvlm-256m-single"):
        model_cache.load_adapter(CATALOGUE["llava-1.5-7b"])


@pytest.mark.parametrize(("models_that_fit", "is_kept"), [(1.5, False), (2, True)])
def test_load_adapter_evicts_only_if_memory_is_insufficient(save_tiny_model, monkeypatch, models_that_fit, is_kept):
    monkeypatch.setattr(model_cache, "_entries", {})
    monkeypatch.setattr(hardware, "get_memory_gb", lambda: models_that_fit * hardware.estimate_required_gb(first))
    first, second = (replace(find_model(save_tiny_model(id)), gb=3) for id in ("llava-1.6-7b", "qwen2.5-vl-7b"))
    weights = weakref.ref(model_cache.load_adapter(first).hf_model)
    gc.collect()
    assert weights()
    model_cache.load_adapter(second)
    assert bool(weights()) == is_kept


def test_tokenize_prompt_strips_control_tokens(load_tiny_model):
    model = load_tiny_model("llava-1.5-7b")
    views = model.build_views(make_image(64, 64))
    assert model.tokenize_prompt("<image> x", views).count(model.hf_model.config.image_token_id) == 576


@pytest.mark.parametrize(("max_tokens", "expected"), [(99, "no grass"), (6, None)])
def test_adapter_answerer_skips_reasoning(load_tiny_model, monkeypatch, max_tokens, expected):
    model = load_tiny_model("glm-4.1v-9b-thinking")
    yes, no = (int(tokens[0]) for tokens in model.yes_no_ids)
    reasoning = [*model.tokenize_text("<think>"), yes, *model.tokenize_text(" a dog? None.</think>")]
    answer = [
        *model.tokenize_text("<|begin_of_box|>"),
        no,
        *model.tokenize_text(" grass"),
        model.tokenizer.eos_token_id,
    ]

    class ScriptedBatch:
        def __init__(self, model, views, turns):
            has_reasoned = model.tokenizer.decode(turns[0].prefix).endswith("None.</think><answer>")
            self.tokens = iter(answer if has_reasoned else reasoning)

        def compute_features(self, tokens, views):
            return tokens

        def decode_step(self, *_):
            return 20.0 * torch.eye(768, device=model.device)[None, [next(self.tokens)]]

        prefill_cache = decode_step

    monkeypatch.setattr(generation, "create_prompt_batch", ScriptedBatch)
    monkeypatch.setattr(
        "bcr_core.models.responses.MAX_THINKING_TOKENS", max_tokens + len(model.tokenize_text("<think>"))
    )
    judge = generation.AdapterAnswerer(model)
    ((actual,),) = judge.answer_queries(
        [judge.encode_image(make_image(64, 64))], [Query("A dog?", 1 if expected is None else 40)]
    )
    if expected is None:
        assert actual == Answer(None, None)
    else:
        assert actual.text.lower() == expected and actual.p_yes < 0.01


@pytest.fixture
def model_directory(smallest_model, tmp_path):
    """Return a writable copy of a model directory."""
    return Path(shutil.copytree(smallest_model, tmp_path / "model"))


def test_changed_weights_change_identity_and_are_reloaded(model_directory):
    spec = find_model(model_directory)
    identity, head = spec.identity, model_cache.load_adapter(spec).hf_model.lm_head.weight.clone()
    (model_directory / "model.safetensors").touch()
    assert spec.identity == identity
    weights = load_file(model_directory / "model.safetensors")
    save_file({name: -weight for name, weight in weights.items()}, model_directory / "new")
    (model_directory / "new").replace(model_directory / "model.safetensors")
    assert spec.identity != identity
    assert torch.equal(model_cache.load_adapter(spec).hf_model.lm_head.weight, -head)


def test_identity_includes_hub_commit(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    cache = tmp_path / "models--llava-hf--llava-1.5-7b-hf"
    for commit in ("a" * 40, "b" * 40):
        files.write_atomically(cache / "snapshots" / commit / "config.json", "{}")
        files.write_atomically(cache / "refs" / "main", commit)
        assert CATALOGUE["llava-1.5-7b"].identity == f"llava-1.5-7b@{commit}"


@pytest.mark.parametrize("fraction", [0, 0.001, 0.5])
def test_load_adapter_rejects_truncated_weights(model_directory, fraction):
    weights = model_directory / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[: int(weights.stat().st_size * fraction)])
    with pytest.raises(ModelError, match="truncated"):
        model_cache.load_adapter(find_model(model_directory))


def test_load_adapter_rejects_missing_weights(model_directory):
    weights = load_file(model_directory / "model.safetensors")
    save_file({name: weight for name, weight in weights.items() if "projector" not in name}, model_directory / "new")
    (model_directory / "new").replace(model_directory / "model.safetensors")
    with pytest.raises(ModelError, match="lacks 4 of its weights"):
        model_cache.load_adapter(find_model(model_directory))


def test_model_loaded_in_inference_mode_supports_autograd(model_directory):
    with torch.inference_mode():
        model = model_cache.load_adapter(find_model(model_directory))
        model.compute_yes_margin(torch.zeros(768, device=model.device))
    x = torch.ones(1, 64, device=model.device, dtype=model.dtype, requires_grad=True)
    model.compute_yes_margin(model.hf_model.lm_head(model.language_model.norm(x))).backward()
    assert x.grad.any()


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**55), lambda: np.empty(2**55), lambda: bytearray(2**55)])
def test_cli_reports_out_of_memory_in_one_line(run_cli, monkeypatch, allocate):
    monkeypatch.setattr(hardware, "check_memory", lambda spec: allocate())
    status, _, error = run_cli("models")
    assert status == 2 and error.startswith("This machine ran out of memory") and error.count("\n") == 1
