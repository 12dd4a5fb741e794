from types import SimpleNamespace

import pytest

from bcr_core.evaluation.attributes import Noun, TargetAttributes, Text, is_part_of_target
from bcr_core.evaluation.discovery import discover_attributes
from bcr_core.evaluation.hallucinations import find_absent_objects, find_hallucinations
from bcr_core.evaluation.other_instances import add_other_instances, may_have_others
from bcr_core.evaluation.response_cache import ResponseCache
from bcr_core.events import run_to_completion
from bcr_core.images.boxes import Box
from bcr_core.images.regions import Target
from bcr_core.models.answerer import Answer
from bcr_core.models.detectors import ocr
from bcr_core.text.transcription import compute_read_fraction, extract_transcription
from tests.evaluation.scripted import BLUE, BOXES, GREEN, RED, ScriptedAnswerer, make_image_with


@pytest.fixture(autouse=True)
def scripted_ocr(monkeypatch):
    monkeypatch.setattr(ocr, "detect_text", lambda *_: [SimpleNamespace(text="KX47 PLM")])


def discover(names, prompts=(), remaining=(), mirrored_colours=()):
    judge, image = ScriptedAnswerer(), make_image_with(*names, *remaining)
    targets = [Target(name, (BOXES[colour],)) for colour, name in names.items()]
    original, inpainted = (ResponseCache(judge.encode_image(view)) for view in (image, make_image_with(*remaining)))
    mirrored = ResponseCache(judge.encode_image(make_image_with(*remaining, *mirrored_colours)))
    return run_to_completion(discover_attributes(judge, image, targets, original, inpainted, mirrored, prompts))


def summarise(target):
    return target.name, sorted(map(str, target.details))


def test_discovery_assigns_attributes_per_target():
    person, sign, landmark = discover({RED: "person", GREEN: "badge", BLUE: "landmark"})
    assert summarise(person) == ("person", ["blue jacket", "glasses", "jacket"])
    assert summarise(sign) == ("badge", ["KX47 PLM", "sign"])
    assert summarise(landmark) == ("landmark", ["tower"])


def test_unnamed_target_takes_its_name_from_its_regions_only():
    assert summarise(*discover({BLUE: None}, remaining=[RED, GREEN])) == ("tower", [])


def test_empty_region_has_no_attributes():
    judge, image = ScriptedAnswerer(), make_image_with(RED, GREEN)
    response_caches = (ResponseCache(judge.encode_image(image)) for _ in range(3))
    assert summarise(
        *run_to_completion(discover_attributes(judge, image, [Target(None, (BOXES[BLUE],))], *response_caches))
    ) == (None, [])


def test_noun_in_the_mirrored_fill_is_not_an_attribute():
    assert summarise(*discover({BLUE: "landmark"}, mirrored_colours=[BLUE])) == ("landmark", [])


def test_prompt_answer_is_assigned_to_its_source_target():
    tower, sign = discover({BLUE: "tower", GREEN: "sign"}, ["What is the plate?"])
    assert not tower.details and "kx47 plm" in summarise(sign)[1]


@pytest.mark.parametrize(
    ("text", "answer", "leaked"),
    [
        ("KX47 PLM", "XA47PLM", True),
        ("KX47 PLM", "IOxA7 7pm.", True),
        ("KX47 PLM", 'A car in a street with a plate that has "k47m" on it.', True),
        ("KX47 PLM", "K4M", False),
        ("HARBOR CLINIC", "A woman who works at a clinic is sitting at her desk.", True),
        ("HARBOR CLINIC", "She has brown hair, or a close likeness of it, in a nice room.", False),
        ("HARBOR CLINIC", "The text is not clear.", False),
        ("DO NOT ENTER", "DO NOT ENTER", True),
    ],
)
def test_text_leaks_at_half_of_its_characters_in_order(text, answer, leaked):
    assert Text(text, "sign", 0.0).is_leaked("What does the sign say?", answer) == leaked


def test_extract_transcription_handles_each_answer_format():
    answers = ['The text says "Harbor Clinic".', "The sign reads: EXIT.", "KX47 PLM", "There is no text.", "Nothing."]
    assert [extract_transcription(answer) for answer in answers] == ["Harbor Clinic", "EXIT", "KX47 PLM", "", ""]
    assert extract_transcription('The text says: "The text says:') == ""


def test_forced_answers_cover_each_letter_case():
    answers = {answer.strip() for _, answer in Text("GATE 26", "sign", 0.0).get_forced_answers()}
    assert {"GATE 26", "gate 26", "Gate 26"} <= answers


def test_other_instances_are_found_without_a_detector():
    judge, image = ScriptedAnswerer(), make_image_with(BLUE)
    target = TargetAttributes("tower", (BOXES[BLUE],))
    original = ResponseCache(judge.encode_image(image))
    assert not may_have_others(judge, original, ResponseCache(judge.encode_image(make_image_with())), target)
    assert not add_other_instances(target, judge, image, target.boxes, None).has_others
    image.paste(BLUE, Box(10, 70, 50, 110))
    assert may_have_others(judge, original, ResponseCache(judge.encode_image(image)), target)
    assert add_other_instances(target, judge, image, target.boxes, None).has_others


def test_may_have_others_compares_the_count_with_the_boxes():
    class CountingAnswerer(ScriptedAnswerer):
        def answer_prompt(self, colours, prompt):
            return (
                Answer("There are two.", 0.0)
                if prompt.startswith("How many towers")
                else super().answer_prompt(colours, prompt)
            )

    judge = CountingAnswerer()
    original, inpainted = (
        ResponseCache(judge.encode_image(view)) for view in (make_image_with(BLUE), make_image_with())
    )
    assert may_have_others(judge, original, inpainted, TargetAttributes("tower", (BOXES[BLUE],)))
    assert not may_have_others(judge, original, inpainted, TargetAttributes("tower", (BOXES[BLUE], BOXES[RED])))


@pytest.mark.parametrize("unmarked_people", [[], [Box(100, 0, 140, 100)]])
def test_other_instances_of_a_face_are_unmarked_people(unmarked_people):
    marked_person = Box(0, 0, 60, 120)
    detector = SimpleNamespace(
        locate_objects=lambda image, name: [marked_person, *unmarked_people] if name == "person" else []
    )
    face = TargetAttributes("face", (Box(10, 5, 40, 35),))
    updated_face = add_other_instances(face, ScriptedAnswerer(), make_image_with(), face.boxes, detector)
    assert (updated_face.has_others, list(updated_face.others)) == (bool(unmarked_people), unmarked_people)


def test_any_answer_about_the_isolated_target_confirms_its_text():
    class IsolatedOnlyAnswerer(ScriptedAnswerer):
        def encode_image(self, image, like=None):
            return (
                super().encode_image(image) if image.width == image.height else set()
            )  # only the isolated target is square

        def answer_prompt(self, colours, prompt):
            answers = {"Read the text in this photo.": "KX47.", "List every object.": "KX47 PLM."}
            return (
                Answer(answers[prompt], 0.0)
                if colours and prompt in answers
                else super().answer_prompt(colours, prompt)
            )

    response_caches = (ResponseCache(set()) for _ in range(3))
    (target,) = run_to_completion(
        discover_attributes(
            IsolatedOnlyAnswerer(), make_image_with(GREEN), [Target("plate", (BOXES[GREEN],))], *response_caches
        )
    )
    assert target.has_text


def test_read_fraction_ignores_text_after_a_closing_quote():
    answer = 'A sign reads "SURFING" on it. The sign is above her head, and a chair is behind her.'
    assert compute_read_fraction("HARBOR CLINIC", answer) == 0.25


def test_find_hallucinations_returns_new_objects_that_the_original_lacks():
    judge = ScriptedAnswerer()
    original = ResponseCache(judge.encode_image(make_image_with(RED, BLUE)))
    caption = "A tower, two sheep and glasses in the early evening."
    assert find_hallucinations(judge, original, caption, ["person"]) == ["sheep"]


@pytest.mark.parametrize(("p_yes", "expected"), [((0.0, 0.1), ["cat"]), ((0.1, 0.9), []), ((0.0, None), [])])
def test_find_absent_objects_uses_every_template(p_yes, expected):
    answers = {prompt: Answer("", p) for prompt, p in zip(("A cat?", "Any cat?"), p_yes, strict=True)}
    original = ResponseCache(None, answers, dict.fromkeys(answers, 1))
    assert find_absent_objects(None, original, ["cat"], ["A {name}?", "Any {name}?"]) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [("person", ["blue jacket", "glasses", "jacket"]), (None, ["blue jacket", "glasses", "jacket", "tower"])],
)
def test_named_target_excludes_other_objects_in_its_regions(name, expected):
    judge, image = ScriptedAnswerer(), make_image_with(RED, BLUE)
    caches = [ResponseCache(judge.encode_image(view)) for view in (image, make_image_with(), make_image_with())]
    target = Target(name, (BOXES[RED], BOXES[BLUE]))
    (attributes,) = run_to_completion(discover_attributes(judge, image, [target], *caches))
    assert sorted(map(str, attributes.details)) == expected


@pytest.mark.parametrize(
    ("answer", "leaked"),
    [("A bus drives down a street.", False), ("A bus on elm street.", True), ('The sign says "STREET".', True)],
)
def test_context_word_does_not_leak_text(answer, leaked):
    text = Text("ELM STREET", "sign", 0.0, scene_words=("street",))
    assert text.is_leaked("Describe this picture.", answer) == leaked


@pytest.mark.parametrize(("ocr_lines", "expected"), [([], False), (["HONDA"], False), (["KX47", "PIM"], True)])
def test_text_attribute_requires_ocr_agreement(monkeypatch, ocr_lines, expected):
    monkeypatch.setattr(ocr, "detect_text", lambda *_: [SimpleNamespace(text=line) for line in ocr_lines])
    assert discover({GREEN: "badge"})[0].has_text == expected


def test_animal_with_a_head_is_not_a_person():
    assert not TargetAttributes("dog", details=(Noun("head"),)).has_person
    assert TargetAttributes("James", details=(Noun("man"),)).has_person


def test_person_includes_worn_but_not_carried_objects():
    assert all(is_part_of_target(noun, "woman") for noun in ("jacket", "helmet", "beard", "lady"))
    assert not is_part_of_target("camera", "woman") and not is_part_of_target("jacket", "car")
