"""Checkpoints as judges, compared with one direct `generate` call per prompt."""

import pytest
import torch
import transformers

from bcr_core.errors import ModelError
from bcr_core.events import run_to_completion
from bcr_core.models import model_cache, responses, untrained
from bcr_core.models.answerer import Answer, Query
from bcr_core.models.backends.judges import find_judge, load_judge
from bcr_core.models.backends.stock import StockAnswerer
from bcr_core.models.loading.catalogue import CATALOGUE, ModelSpec, find_model, find_size_variant
from tests.conftest import make_image
from tests.models.adapters.test_families import SIZE, build_stock_inputs

QUERIES = [Query("Describe this picture.", 6), Query("Can you see any dog here?"), Query("What is this?", 3)]


@pytest.mark.parametrize("family", ["smolvlm2-500m", "llava-1.6-7b", "qwen2.5-vl-7b", "instructblip-vicuna-7b"])
def test_stock_answerer_matches_generate(load_tiny_model, family):
    model = load_tiny_model(family)
    judge = StockAnswerer("judge", model.hf_model, model.processor)
    images = [make_image(*SIZE), make_image(90, 300, seed=1)]
    for image, answers in zip(images, judge.answer_queries(images, QUERIES), strict=True):
        for query, answer in zip(QUERIES, answers, strict=True):
            options = {"do_sample": False, "output_scores": True, "return_dict_in_generate": True}
            inputs = build_stock_inputs(model, image, query.prompt)
            output = model.hf_model.generate(**inputs, max_new_tokens=query.max_tokens, **options)
            text = model.tokenizer.decode(output.sequences[0, -len(output.scores) :], skip_special_tokens=True)
            assert answer.text == (text.strip() or None)
            assert answer.p_yes == pytest.approx(
                float(model.compute_yes_margin(output.scores[0][0]).sigmoid()), abs=1e-4
            )


def test_stock_answerer_runs_tower_once_per_image(load_tiny_model):
    model, calls = load_tiny_model("llava-1.5-7b"), []
    with model.blocks[0].register_forward_hook(lambda *_: calls.append(1)):
        StockAnswerer("judge", model.hf_model, model.processor).answer_queries([make_image(*SIZE)], QUERIES)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        (["<think>", "Yes", " a dog</think>", "\n", "No", " dog", " here"], Answer("No dog", 0)),
        (["<think>"] * 99, None),
    ],
)
def test_stock_answerer_skips_reasoning(load_tiny_model, monkeypatch, chunks, expected):
    model = load_tiny_model("llava-1.5-7b")
    tokens = iter([token for text in chunks for token in model.tokenize_text(text)])
    monkeypatch.setattr(responses, "MAX_THINKING_TOKENS", 10)

    def override_logits(module, inputs, logits):
        return torch.zeros_like(logits).index_fill(-1, logits.new_tensor([next(tokens)]).long(), 200)

    with model.hf_model.lm_head.register_forward_hook(override_logits):
        answers = StockAnswerer("judge", model.hf_model, model.processor).answer_queries(
            [make_image(*SIZE)], [Query("A dog?", 2)]
        )
    assert answers == [[expected or Answer(None, None)]]


def test_family_without_adapter_is_judge_only(tmp_path):
    tokenizer = untrained.build_tokenizer()
    tiny_shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.VipLlavaConfig(
        vision_config={**tiny_shape, "model_type": "clip_vision_model", "image_size": 336, "patch_size": 14},
        text_config={**tiny_shape, "model_type": "llama", "vocab_size": len(tokenizer)},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        vision_feature_layers=[-1, -2],
    )
    torch.manual_seed(0)
    transformers.VipLlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    untrained.build_processor("llava").save_pretrained(tmp_path)

    spec = find_judge(tmp_path)
    judge = run_to_completion(load_judge(spec))
    first, second = judge.answer_queries([judge.encode_image(make_image(40, 40, seed)) for seed in (0, 1)], QUERIES)
    assert judge.id == spec.id == str(tmp_path)
    assert len(first) == len(QUERIES) and 0 < first[1].p_yes != second[1].p_yes
    with pytest.raises(ModelError, match="'vipllava', which can only judge"):
        find_model(tmp_path)


def test_find_judge_returns_catalogue_spec():
    assert find_judge(" SmolVLM2-500M-single") is CATALOGUE["smolvlm2-500m-single"]


def test_find_judge_uses_adapter_for_blip_2(save_tiny_model):
    assert isinstance(find_judge(save_tiny_model("blip2-flan-t5-xl")), ModelSpec)


def test_load_judge_reuses_cached_weights(smallest_model):
    assert (
        run_to_completion(load_judge(find_judge(smallest_model))).hf_model
        is model_cache.load_adapter(find_model(smallest_model)).hf_model
    )


def test_find_size_variant_never_returns_smolvlm2():
    variants = {spec.id: find_size_variant(spec).id for spec in CATALOGUE.values() if find_size_variant(spec)}
    assert variants["smolvlm-256m-single"] == "smolvlm-500m-single"
    assert not any("smolvlm2" in variant_id for variant_id in variants.values())
