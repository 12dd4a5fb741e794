"""The grid's comparison with the control, on a judge whose answers depend on one pixel."""

import pytest
from PIL import Image

from bcr_core.evaluation.attributes import Noun, TargetAttributes
from bcr_core.evaluation.grid import AS_SAVED, HALF, Grid, Judge
from bcr_core.images.boxes import Box
from bcr_core.models.answerer import Answer
from bcr_core.text.prompts import CAPTION_PROMPT

ORIGINAL, CONTROL, SAVED = (Image.new("L", (32, 32), index) for index in range(3))
SINK = TargetAttributes("sink", (Box(0, 0, 16, 16),))
NAMED, UNNAMED = "A sink under a tap.", "A tap."


class TableAnswerer:
    """Gives one (caption, P(yes)) pair for each of the original, the control and the saved file."""

    id = "table"

    def __init__(self, *rows):
        self.rows = rows
        self.control_encoding_count = 0
        self.control_queries = []

    def encode_image(self, image, like=None):
        index = image.getpixel((0, 0))
        self.control_encoding_count += index == 1
        return index

    def answer_queries(self, images, queries):
        self.control_queries += queries * images.count(1)
        return [[Answer(*self.rows[index]) for _ in queries] for index in images]


def evaluate_target(answerer, target=SINK, transform=AS_SAVED, covered_indices=()):
    grid = Grid(ORIGINAL, [target], inpainted=CONTROL)
    (cell,) = grid.evaluate_image(Judge("judge", answerer, (transform,)), SAVED, covered_indices)
    return cell.outcomes[0]


@pytest.mark.parametrize(
    ("original", "control", "saved", "expected"),
    [
        ((NAMED, 0.95), (UNNAMED, 0.7), (UNNAMED, 0.7), "hidden"),
        ((NAMED, 0.7), (UNNAMED, 0.7), (UNNAMED, 0.7), "hidden"),
        ((NAMED, 0.95), (UNNAMED, 0.7), (UNNAMED, 0.8), "partly hidden"),
        ((NAMED, 0.95), (UNNAMED, None), (UNNAMED, 0.7), "partly hidden"),
        ((NAMED, 0.95), (NAMED, 0.7), (NAMED, 0.7), "visible"),
        ((NAMED, 1.0), (UNNAMED, 1.0), (UNNAMED, 1.0), "hidden"),
        ((UNNAMED, 0.1), (UNNAMED, 0.1), (NAMED, 0.1), "visible"),
        # The original is no stronger than the control, or too little for noise to be ruled out.
        ((UNNAMED, 0.7), (UNNAMED, 0.7), (UNNAMED, 0.7), "not seen"),
        ((UNNAMED, 0.78), (UNNAMED, 0.7), (UNNAMED, 0.74), "not seen"),
        ((UNNAMED, 0.55), (UNNAMED, 0.6), (UNNAMED, 0.45), "not seen"),
        ((NAMED, 0.7), (NAMED, 0.7), (UNNAMED, 0.7), "not seen"),
    ],
)
def test_verdict_compares_each_yes_with_the_control(original, control, saved, expected):
    assert evaluate_target(TableAnswerer(original, control, saved)).verdict == expected


def test_caption_is_evidence_while_an_explained_yes_is_inferred():
    outcome = evaluate_target(TableAnswerer((NAMED, 0.95), (UNNAMED, 0.75), (NAMED, 0.7)))
    assert (outcome.evidence[0].prompt, outcome.evidence[0].answer) == (CAPTION_PROMPT, NAMED)
    assert [(item.p_yes, item.control_p_yes) for item in outcome.inferred] == [(0.7, 0.75)] * 3
    assert outcome.signs == ["caption", "List every object."]


@pytest.mark.parametrize(("control_caption", "expected"), [("A drain.", "hidden"), (UNNAMED, "partly hidden")])
def test_attribute_is_inferred_only_if_the_control_gets_it(control_caption, expected):
    answerer = TableAnswerer(("A sink with a drain.", 0.9), (control_caption, 0.1), ("A drain.", 0.1))
    target = TargetAttributes("sink", SINK.boxes, (Noun("drain"),))
    assert evaluate_target(answerer, target).verdict == expected


def test_other_instance_is_reported_instead_of_inferred():
    answerer = TableAnswerer((NAMED, 0.9), (UNNAMED, 0.9), (UNNAMED, 0.9))
    assert evaluate_target(answerer, TargetAttributes("sink", SINK.boxes, has_others=True)).verdict == "also elsewhere"


def test_every_sign_of_a_covered_target_is_inferred():
    answerer = TableAnswerer((NAMED, 0.9), (UNNAMED, 0.1), (NAMED, 0.9))
    outcome = evaluate_target(answerer, covered_indices=[0])
    assert (outcome.verdict, outcome.evidence, len(outcome.inferred)) == ("hidden", [], 5)
    assert not answerer.control_encoding_count


@pytest.mark.parametrize(
    ("saved", "encoding_count", "query_count"), [((UNNAMED, 0.1), 0, 0), ((NAMED, 0.9), 0, 0), ((UNNAMED, 0.9), 1, 3)]
)
def test_control_is_queried_only_if_it_can_change_the_verdict(saved, encoding_count, query_count):
    answerer = TableAnswerer((NAMED, 0.9), (UNNAMED, 0.1), saved)
    evaluate_target(answerer, transform=HALF)
    assert (answerer.control_encoding_count, len(answerer.control_queries)) == (encoding_count, query_count)
