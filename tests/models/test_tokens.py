"""Answer and end token ids, with byte-level and SentencePiece tokenizers."""

import copy

import pytest
import transformers

from bcr_core.models import model_cache
from bcr_core.models.backends.stock import StockAnswerer


def test_encode_answer_matches_sentencepiece_labels(load_tiny_model):
    model = copy.copy(load_tiny_model("blip2-flan-t5-xl"))
    model.tokenizer = transformers.AutoTokenizer.from_pretrained("google/flan-t5-small")
    for answer in ("The plate reads KX47 PLM", "Yes", "47 people"):
        expected = model.tokenizer(text_target=answer).input_ids[:-1]
        assert model.encode_answer(f" {answer}") == model.encode_answer(answer) == expected


def test_encode_answer_has_no_space_token_with_a_llama_tokenizer(load_tiny_model):
    model = copy.copy(load_tiny_model("llava-1.5-7b"))
    vocabulary = {token: index for index, token in enumerate(["<unk>", "<s>", "</s>", "▁", "a", "▁a"])}
    model.tokenizer = transformers.LlamaTokenizer(vocab=vocabulary, merges=[("▁", "a")])
    assert model.encode_answer(" a") == model.encode_answer("a") == [vocabulary["▁a"]]


@pytest.mark.parametrize(("model_id", "expected"), [("smolvlm-256m-single", " a dog"), ("qwen2.5-vl-7b", "a dog")])
def test_encode_answer_adds_a_space_unless_the_prompt_ends_in_whitespace(load_tiny_model, model_id, expected):
    model = load_tiny_model(model_id)
    assert {model.tokenizer.decode(model.encode_answer(text)) for text in ("a dog", " a dog")} == {expected}


def test_instructblip_stops_at_the_end_token_of_its_config_or_its_tokenizer(load_tiny_model, monkeypatch):
    shared = load_tiny_model("instructblip-vicuna-7b")
    monkeypatch.setattr(shared.generation_config, "eos_token_id", 1)
    assert model_cache.create_adapter(shared.spec, shared.hf_model, shared.processor).end_tokens == [1, 2]
    assert StockAnswerer("instructblip", shared.hf_model, shared.processor).end_tokens == [1, 2]
