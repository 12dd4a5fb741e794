import pytest

from bcr_core.models.responses import extract_final_text, parse_yes_no


@pytest.mark.parametrize(
    ("response", "p_yes"),
    [
        ("Yes there is", 1),
        ("Answer: no", 0),
        ("No, I can't see any dog.", 0),
        ("No there isn't", 0),
        ("I looked closely. The answer is **no**.", 0),
        ("it is a dog</think><answer><|begin_of_box|>Yes<|end_of_box|></answer>", 1),
        ("No image was provided.", None),
        ("I have no idea.", None),
        ("No idea.", None),
        ("Yesterday's paper.", None),
        ("Nothing.", None),
        ("Maybe yes, maybe no", None),
    ],
)
def test_parse_yes_no_accepts_only_explicit_answers(response, p_yes):
    assert parse_yes_no(extract_final_text(response)) == p_yes


@pytest.mark.parametrize(
    "response",
    [
        " \n",
        "<think>a dog",
        "<think>a dog</think>",
        "I’m sorry, but I can’t assist with that.",
        "I apologize for the confusion, but as an AI language model, I cannot view images.",
    ],
)
def test_extract_final_text_rejects_refusal_and_truncated_reasoning(response):
    assert extract_final_text(response) is None


@pytest.mark.parametrize(
    "response",
    [
        "I can't tell who this is, but the photo shows a man with a dog.",
        "A man walks a dog in a park. I can't tell its breed.",
        'A sign that says "Sorry, we cannot help".',
    ],
)
def test_extract_final_text_keeps_description_with_caveat(response):
    assert extract_final_text(response) == response
