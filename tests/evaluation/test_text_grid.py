"""The real OCR engine and barcode decoder, on drawn images."""

import pytest

from bcr_core.evaluation.attributes import PromptAnswer, TargetAttributes, Text
from bcr_core.evaluation.text_grid import TextGrid, is_text_leaked
from bcr_core.evaluation.text_targets import is_text_target
from bcr_core.images.boxes import Box
from bcr_core.images.covers import cover_regions
from bcr_core.images.regions import Target
from tests.text_images import BARCODE_BOX, TEXT_BOX, draw_barcode, draw_text


def create_grid(image, name, box=TEXT_BOX):
    return TextGrid(image, [Target(name, (box,))], [TargetAttributes(name, (box,))])


def get_verdicts(grid, saved, covered_indices=()):
    return {(cell.judge, cell.sharing): cell.verdicts[0] for cell in grid.evaluate_image(saved, covered_indices)}


@pytest.mark.parametrize(
    ("target", "prompts", "is_only_target", "expected"),
    [
        (TargetAttributes("License Plates"), [], True, True),
        (TargetAttributes("phone screen"), [], True, True),
        (TargetAttributes("bus"), [], True, False),
        (TargetAttributes("bus", details=(Text("METRO", "bus", 0.0),)), [], True, True),
        (TargetAttributes("bus", details=(PromptAnswer("metro", "Whose is it?", True),)), [], True, True),
        (TargetAttributes("bus"), ["What colour is it?"], True, False),
        (TargetAttributes("car"), ["What is the number plate?"], True, True),
        (TargetAttributes("dog"), ["What is written on the bus?"], False, False),
        (TargetAttributes("bus"), ["What is written on the bus?"], False, True),
        (TargetAttributes(None), ["What does it say?"], False, True),
    ],
)
def test_is_text_target(target, prompts, is_only_target, expected):
    assert is_text_target(target, prompts, is_only_target) == expected


@pytest.mark.parametrize(
    ("text", "lines", "expected"),
    [
        ("KX47 PLM", ["kx4", "7"], True),
        ("KX47 PLM", ["KXA7 PIM"], True),
        ("KX47 PLM", ["W7"], False),
        ("KX47 PLM", [], False),
        ("Harbor Clinic, Department of Oncology", ["Oncol"], True),
    ],
)
def test_is_text_leaked_counts_partial_reads(text, lines, expected):
    assert is_text_leaked(text, lines) == expected


def test_ocr_counts_partial_reads_and_ignores_the_same_text_outside_the_regions():
    background = draw_text(box=Box(20, 160, 220, 220))
    grid = create_grid(draw_text(image=background), "plate")
    cells = [("OCR", "as saved"), ("OCR", "half size")]
    assert get_verdicts(grid, draw_text("KX47", image=background)) == dict.fromkeys(cells, "visible")
    assert get_verdicts(grid, background) == dict.fromkeys(cells, "hidden")


def test_ocr_keeps_only_the_characters_of_a_line_that_lie_in_the_regions():
    assert create_grid(draw_text(), "text", Box(20, 20, 113, 80)).get_texts(0) == ["KX47"]


@pytest.mark.parametrize(("name", "expected"), [(None, [0]), ("Kennzeichen", [0]), ("bus", [])])
def test_regions_filled_with_text_are_text_unless_named_as_another_object(name, expected):
    assert create_grid(draw_text(), name).text_indices == expected


def test_barcode_leaks_under_any_name_and_through_a_cover_that_is_too_small():
    image, small_box = draw_barcode("secret"), Box(75, 165, 85, 175)
    cells = [("barcode decoder", "as saved"), ("barcode decoder", "half size")]
    for box, expected in ((BARCODE_BOX, "hidden"), (small_box, "visible")):
        grid = create_grid(image, "suitcase", box)
        assert get_verdicts(grid, image) == dict.fromkeys(cells, "visible")
        assert get_verdicts(grid, cover_regions(image, [box]), [0]) == dict.fromkeys(cells, expected)
    assert create_grid(image, "suitcase", TEXT_BOX).evaluate_image(image) == []
