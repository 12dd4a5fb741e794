"""Rendering of results in the answer and card panels, for each verdict and for wide reach."""

import html
import re
from dataclasses import replace

import pytest

from bcr_core.evaluation.evidence import Evidence
from bcr_core.evaluation.verdict import JudgeOutput
from bcr_core.events import Cell
from bcr_core.pipelines.result import JudgeResult, PromptResult, TargetResult
from tests.browser.tiny import override_default_models
from tests.ui.conftest import FakeBrowser
from ui.queue.tasks import Card
from ui.views.curves import TERM_LABELS


def extract_text(panel):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", panel)).split())


@pytest.fixture
def render_result(create_conceal_tab):
    """Return a function that updates the first example's result and returns the answer and cards panels' text."""
    client = FakeBrowser(create_conceal_tab(BCR_MODELS="smolvlm-256m-single"))
    cards = client.tab.stored_examples["example-camera"].cards

    def render_panels(**changes):
        cards["bcr-plus"] = replace(cards["bcr-plus"], result=cards["bcr-plus"].result.model_copy(update=changes))
        return extract_text(client.get_panel("answer")), extract_text(client.get_panel("cards"))

    return render_panels


def create_target(name, verdict, **fields):
    return TargetResult(object=name, verdict=verdict, boxes=[], **fields)


@pytest.mark.parametrize(
    ("verdict", "headline"),
    [
        ("visible", "The model still sees the dog"),
        ("partly hidden", "Signs of the dog remain"),
        ("also elsewhere", "There is another dog outside your marks"),
        ("not seen", "No judge saw the dog to begin with"),
        ("hidden", "The model no longer sees the cat or the dog"),
    ],
)
def test_headline_names_only_targets_with_file_verdict(render_result, verdict, headline):
    targets = [create_target("cat", "hidden"), create_target("dog", verdict)]
    answer, _ = render_result(
        verdict=verdict, object="cat and dog", targets=targets, grid=[Cell("a", "as saved", verdict)]
    )
    assert re.search(f"stored result {headline} [“T]", answer)
    assert "No judge can tell the cat" in answer
    assert ("Cover what stays visible" in answer) == (verdict != "hidden")


def test_headline_states_when_context_reveals_target(render_result):
    answer, _ = render_result(verdict="not seen", targets=[create_target("dog", "not seen", is_inferred=True)])
    assert "The rest of the photo gives the dog away" in answer


def test_panels_render_leaks_hallucinations_prompts_and_covers_as_text(render_result):
    answer, cards = render_result(
        verdict="partly hidden",
        targets=[create_target("sign", "partly hidden", leaks=["STOP"]), create_target("cat", "hidden", covered=True)],
        leaks=["STOP"],
        invented=["kite"],
        prompts=[PromptResult(prompt="<i>Read it</i>", before="Stop.", after="It says stop.", leaked=True)],
        grid=[Cell("a", "as saved", "hidden"), Cell("a", "crop", "partly hidden"), Cell("b", "crop", "not seen")],
    )
    assert "“<i>Read it</i>” still gives it away Before Stop. Now It says stop." in answer
    assert "some remain: STOP" in answer and "may not be there: kite" in answer and "cat was painted over" in answer
    assert re.search("✓ hidden ◐ partly b not tried never seen", answer)
    assert "BCR+ partly hidden some covered" in cards and "Still given away: STOP" in cards


def test_answer_shows_deciding_prompts_with_leaks_first(render_result):
    before = JudgeOutput("A room.", False, {"A cat?": 0.99, "Any cat?": 0.9, "One cat?": 0.8}, None)
    after = JudgeOutput("A room.", False, {"A cat?": 0.0, "Any cat?": 0.2, "One cat?": 0.6}, None)
    answer, _ = render_result(
        judges={"a": JudgeResult(before=before, after=after, verdict="partly hidden")},
        evidence=[Evidence("cat", "cat", "a", "crop", "Any cat?", "Yes", 0.7, 0.1)],
        inferred=[Evidence("cat", "cat", "a", "as saved", "One cat?", "Yes", 0.6, 0.65)],
    )
    pattern = r"“([^”]*)” Before \w+, with P\(yes\) = (\S+)\. Now \w+, with P\(yes\) = (\S+)\. (.*?) a, (crop|as saved)"
    assert re.findall(pattern, answer) == [
        ("Any cat?", "0.90", "0.70", "Without it No, with P(yes) = 0.10. still gives it away", "crop"),
        ("A cat?", "0.99", "0.00", "no longer gives it away", "as saved"),
        ("One cat?", "0.80", "0.60", "Without it Yes, with P(yes) = 0.65. guessed from the rest", "as saved"),
    ]


def test_wide_result_lists_all_judges_transforms_and_term_labels(create_conceal_tab):
    client = FakeBrowser(create_conceal_tab(BCR_MODELS="smolvlm-256m-single"), methods=["bcr-plus"], steps="8")
    client.add_image()
    with override_default_models():
        client.send_action("start")
        client.run_jobs()
    (card,) = client.jobs[0].get_outputs(Card)
    answer = extract_text(client.get_panel("answer"))
    assert "as saved JPEG 75 half size crop stock tiling" in answer
    assert "smolvlm-500m-single held-out" in answer and "What the other judges said smolvlm-500m-single" in answer
    assert client.get_panel("answer").count('class="cell ') - answer.count("not tried") == len(card.result.grid)
    assert {"features", "answer_margin"} <= {term for step in card.curve for term in step.terms} <= set(TERM_LABELS)
