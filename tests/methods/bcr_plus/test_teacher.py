"""The teacher's bans: a tiny random language model behind Flan-T5's real SentencePiece tokenizer."""

import copy
from dataclasses import replace

import pytest
import torch
import transformers

from bcr_core.evaluation.response_cache import ResponseCache
from bcr_core.images.boxes import Box
from bcr_core.methods.bcr_plus.losses import compute_invention_penalty
from bcr_core.methods.bcr_plus.references import build_references
from bcr_core.methods.bcr_plus.teacher import Teacher
from bcr_core.methods.bcr_plus.vocabulary import BANNED_LOGIT
from bcr_core.methods.configs.bcr_plus import MODEL_REACH
from bcr_core.models.answerer import Answer
from bcr_core.models.inference.generation import build_direct_turn
from bcr_core.text.prompts import CAPTION_PROMPT
from tests.attack_inputs import make_attack_input
from tests.conftest import make_image

CAPTION = "A giraffe stands by a table."


@pytest.fixture(scope="module")
def model(load_tiny_model):
    tiny = load_tiny_model("llava-1.5-7b")
    tokenizer = transformers.AutoTokenizer.from_pretrained("google/flan-t5-small")
    hf_model = copy.deepcopy(tiny.hf_model)
    hf_model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = type(tiny)(tiny.spec, hf_model.requires_grad_(False), tiny.processor)
    model.tokenizer = tokenizer
    model.tokenize_prompt = tiny.tokenize_prompt
    return model


@pytest.fixture
def teacher(model, monkeypatch):
    """The original shows a table, and also a lamp that its caption omits."""
    monkeypatch.setattr(
        ResponseCache, "get_p_yes", lambda _, question: float("table" in question or "lamp" in question)
    )
    attack_input = make_attack_input(model, make_image(90, 60), [Box(20, 10, 60, 50)], "giraffe")
    original = ResponseCache(attack_input.clean, {CAPTION_PROMPT: Answer(CAPTION, None)})
    attack_input = replace(attack_input, original=original)
    return Teacher(attack_input, build_references(attack_input, MODEL_REACH.references), MODEL_REACH)


def get_banned_pieces(teacher, prompt, answer):
    token_ids = teacher.model.tokenize_text(answer)
    (output,) = teacher.score_turns([build_direct_turn(teacher.model, prompt, token_ids)])
    log_probs = output.log_probs[range(len(token_ids)), token_ids]
    return [index for index, log_prob in enumerate(log_probs) if log_prob < BANNED_LOGIT / 2]


def test_name_of_several_tokens_is_banned_where_it_starts(teacher):
    assert len(teacher.model.tokenize_text("giraffe")) > 2
    (index,) = get_banned_pieces(teacher, "Describe the image.", "The table is near the giraffe")
    token_ids = teacher.model.tokenize_text("The table is near the giraffe")
    assert teacher.model.tokenizer.decode(token_ids[index:]).strip() == "giraffe"
    (turn,) = teacher.build_naming_turns()
    assert "giraffe" in teacher.model.tokenizer.decode(turn.continuation)


def test_unknown_object_is_banned_in_descriptions_only(teacher):
    assert get_banned_pieces(teacher, "Describe the image.", "The chair is near the table") == [1]
    assert get_banned_pieces(teacher, "What does the text say?", "The chair is near the table") == []


def test_object_that_original_confirms_becomes_known(teacher):
    vocabulary = teacher.vocabulary
    assert vocabulary.context_nouns == ["table"]
    words = ["chair", "lamp", "table", "evening", "runs"]
    token_ids = [teacher.model.tokenize_text(word)[0] for word in words]
    logits = torch.zeros_like(vocabulary.invention_mask).index_fill(
        0, torch.tensor(token_ids).to(teacher.model.device), 9
    )

    def get_banned_words():
        constrained = vocabulary.ban_inventions(logits)
        return [word for word, token_id in zip(words, token_ids, strict=True) if constrained[token_id] < 0]

    assert get_banned_words() == ["chair", "lamp"]
    assert vocabulary.find_inventions(["There is a chair near a lamp on a table in the evening."]) == {"chair"}
    assert get_banned_words() == ["chair"]


def test_invention_penalty_counts_masked_tokens():
    logits = torch.tensor([[0.1, 0.9], [0.4, 0.6]]).log()
    penalty = compute_invention_penalty(logits, torch.tensor([0, BANNED_LOGIT]), offset=0)
    assert float(penalty.exp()) == pytest.approx(1 + 0.1 + 0.4)
