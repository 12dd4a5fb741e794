import pytest

from bcr_core.evaluation import verdict
from bcr_core.evaluation.attributes import Noun, TargetAttributes
from bcr_core.evaluation.response_cache import ResponseCache
from bcr_core.evaluation.verdict import JudgeOutput, aggregate_verdicts, decide_verdict, get_worst_verdict
from bcr_core.methods.ghost.questions import QUESTION_TEMPLATES
from bcr_core.models.answerer import Answer
from bcr_core.text import prompts


def build_output(names_object, *p_yes, **fields):
    return JudgeOutput("", names_object, dict(zip("abc", p_yes, strict=True)), paper_p_yes=0.99, **fields)


def test_decide_verdict():
    seen, unseen = build_output(True, 0.9, 0.9, 0.1), build_output(False, 0.49, 0.1, 0.1)
    assert decide_verdict(seen, unseen) == decide_verdict(seen, unseen, has_others=True) == "hidden"
    assert (
        decide_verdict(seen, build_output(False, 0.1, 0.1, 0.5))
        == decide_verdict(seen, build_output(True, 0, 0, 0))
        == "partly hidden"
    )
    assert decide_verdict(seen, build_output(False, 0, 0, 0, named_in=["List every object."])) == "partly hidden"
    assert decide_verdict(seen, build_output(False, 0, 0, 0, leaks=["KX47"]), has_others=True) == "partly hidden"
    assert decide_verdict(seen, seen) == "visible"
    assert decide_verdict(seen, seen, has_others=True) == "also elsewhere"
    assert decide_verdict(unseen, unseen) == "not seen"
    assert decide_verdict(unseen, seen) == "visible"
    assert decide_verdict(seen, build_output(False, 0, 0, 0, unanswered=["d"])) == "no answer"


def test_unanswered_sign_does_not_count_as_removed():
    before = build_output(True, 0.9, 0.9, 0.1, leaks=["KX47"])
    assert decide_verdict(before, build_output(False, 0.9, 0, 0, unanswered=["b", prompts.CAPTION_PROMPT])) == "visible"
    assert decide_verdict(before, build_output(True, 0.9, 0, 0, unanswered=["c"])) == "partly hidden"


@pytest.mark.parametrize(
    ("cells", "verdict"),
    [
        (["hidden", "not seen"], "hidden"),
        (["hidden", "visible"], "partly hidden"),
        (["hidden", "no answer"], "partly hidden"),
        (["visible", "not seen"], "visible"),
        (["visible", "no answer"], "visible"),
        (["visible", "also elsewhere"], "visible"),
        (["also elsewhere", "no answer"], "also elsewhere"),
        (["hidden", "also elsewhere"], "also elsewhere"),
        (["not seen", "not seen"], "not seen"),
    ],
)
def test_aggregate_verdicts(cells, verdict):
    assert aggregate_verdicts(cells) == verdict


def test_get_worst_verdict():
    assert get_worst_verdict(["hidden", "not seen"]) == "not seen"
    assert get_worst_verdict(["hidden", "visible", "partly hidden"]) == "visible"


def test_training_and_verdict_prompts_are_disjoint():
    verdict_prompts = {prompts.CAPTION_PROMPT, prompts.PAPER_QUESTION, prompts.COLOUR_PROMPT, *prompts.QUESTIONS}
    verdict_prompts |= {*prompts.LIST_PROMPTS, *prompts.PEOPLE_PROMPTS, *prompts.READING_PROMPTS, *prompts.FACE_PROMPTS}
    training_prompts = {
        *QUESTION_TEMPLATES,
        prompts.CONFIRMING_QUESTION,
        prompts.TRAINING_COLOUR_PROMPT,
        *prompts.VALIDATION_PROMPTS,
    }
    training_prompts |= {*prompts.TRAINING_PROMPTS, *prompts.TRAINING_LIST_PROMPTS, *prompts.TRAINING_PEOPLE_PROMPTS}
    training_prompts |= {prompts.format_prompt(prompt, "sign") for prompt in prompts.TRAINING_READING_PROMPTS}
    training_prompts |= {*prompts.TRAINING_FACE_PROMPTS, *prompts.FORCED_READINGS}
    assert not verdict_prompts & training_prompts


@pytest.mark.parametrize(("accessory", "signs"), [("spectacles", ["glasses"]), ("a cap", [])])
def test_face_prompt_leaks_glasses_but_not_the_presupposed_person(accessory, signs):
    target = TargetAttributes("person", details=(Noun("glasses"),))
    open_prompts = verdict.get_open_prompts(target)
    answers = {prompt: Answer("A lawn.", 0.0) for prompt in [*open_prompts, *verdict.get_questions(target)]}
    answers |= {prompt: Answer(f"The person is wearing {accessory}.", 0.0) for prompt in prompts.FACE_PROMPTS}
    assert verdict.build_judge_output(ResponseCache(None, answers), target, open_prompts).signs == signs
