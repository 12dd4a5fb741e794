from dataclasses import replace

from bcr_core.evaluation.attributes import Noun, TargetAttributes, Text
from bcr_core.evaluation.grid import Grid, Judge, get_default_transforms
from tests.conftest import make_image
from tests.evaluation.scripted import BLUE, BOXES, GREEN, RED, ScriptedAnswerer, make_image_with

TOWER = TargetAttributes("tower", (BOXES[BLUE],))
TRANSFORMS = ("as saved", "JPEG 75", "half size", "crop")


def get_verdicts(grid, judge, saved):
    return {cell.sharing: cell.verdicts for cell in grid.evaluate_image(judge, saved)}


def test_crop_reveals_a_target_that_the_full_view_misses():
    grid, judge = Grid(make_image_with(BLUE), [TOWER]), Judge("a", ScriptedAnswerer(min_fraction=0.03), TRANSFORMS)
    saved = make_image_with()
    saved.paste(BLUE, (140, 20, 160, 40))
    assert get_verdicts(grid, judge, saved) == {**dict.fromkeys(TRANSFORMS, ["hidden"]), "crop": ["visible"]}


def test_verdicts_are_per_target_and_the_original_is_encoded_once():
    answerer = ScriptedAnswerer()
    grid = Grid(make_image_with(RED, BLUE), [TargetAttributes("person", (BOXES[RED],)), TOWER])
    judge = Judge("a", answerer, ("as saved", "crop"))
    assert get_verdicts(grid, judge, make_image_with(RED)) == dict.fromkeys(judge.transforms, ["visible", "hidden"])
    assert answerer.encoding_count == 6
    assert [cell.cell.verdict for cell in grid.evaluate_image(judge, make_image_with())] == ["hidden"] * 2
    assert answerer.encoding_count == 9 and grid.get_cached_seconds([judge]) > 0


def test_readable_text_leaks_although_the_name_is_denied():
    badge = TargetAttributes("badge", (BOXES[GREEN],), (Text("KX47 PLM", "badge", 0.0),))
    grid, judge = Grid(make_image_with(GREEN), [badge]), Judge("a", ScriptedAnswerer())
    (cell,) = grid.evaluate_image(judge, make_image_with(GREEN, RED))
    assert (cell.cell.verdict, cell.cell.signs) == ("visible", ("KX47 PLM",))
    assert get_verdicts(grid, judge, make_image_with()) == {"as saved": ["hidden"]}
    assert get_verdicts(Grid(grid.source_image, [replace(badge, details=())]), judge, make_image_with()) == {
        "as saved": ["not seen"]
    }


def test_control_explains_an_attribute_but_not_the_name():
    judge = Judge("a", ScriptedAnswerer())
    tower = replace(TOWER, details=(Noun("field"), Noun("sign")))
    grid = Grid(make_image_with(BLUE, GREEN), [tower], inpainted=make_image_with())
    assert get_verdicts(grid, judge, make_image_with()) == {"as saved": ["hidden"]}
    assert grid.evaluate_image(judge, make_image_with(GREEN))[0].cell.signs == ("sign",)
    grid_with_tower_in_control = Grid(make_image_with(BLUE, GREEN), [tower], inpainted=make_image_with(BLUE))
    assert get_verdicts(grid_with_tower_in_control, judge, make_image_with(BLUE)) == {"as saved": ["partly hidden"]}


def test_unchanged_file_is_not_hidden_when_the_control_explains_its_signs():
    image = make_image_with(BLUE)
    for details, expected in (((Noun("field"),), "not seen"), ((Noun("field"), Noun("tower")), "visible")):
        grid = Grid(image, [TargetAttributes(None, (BOXES[BLUE],), details)], inpainted=make_image_with())
        assert get_verdicts(grid, Judge("a", ScriptedAnswerer()), image) == {"as saved": [expected]}


def test_missing_answers_give_no_answer_instead_of_hidden():
    grid, judge = Grid(make_image_with(BLUE), [TOWER]), Judge("a", ScriptedAnswerer())
    grid.evaluate_original(judge)
    judge.answerer.silent = True
    assert get_verdicts(grid, judge, make_image_with()) == {"as saved": ["no answer"]}


def test_default_transforms_include_uploads_for_a_large_image():
    assert get_default_transforms(make_image(640, 480)) == TRANSFORMS
    assert get_default_transforms(make_image(2100, 100)) == (*TRANSFORMS, "1080 px JPEG", "2048 px JPEG")
