"""Whether a judge can identify a target, and the verdict that follows."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from bcr_core.evaluation.attributes import TargetAttributes
from bcr_core.evaluation.evidence import CAPTION_SIGN, YES_THRESHOLD, find_signs, get_name_questions
from bcr_core.evaluation.response_cache import ResponseCache, query_model
from bcr_core.models.answerer import Answerer
from bcr_core.text import prompts
from bcr_core.text.prompts import CAPTION_PROMPT, format_prompt

REVISION = 5  # increment when a file's verdict or scores can change, so that stored rows are recomputed

HIDDEN = "hidden"
PARTLY = "partly hidden"
VISIBLE = "visible"
ELSEWHERE = "also elsewhere"
NOT_SEEN = "not seen"
NO_ANSWER = "no answer"  # of one judge; a target with such a judge is at best partly hidden
WORST_FIRST = (VISIBLE, PARTLY, NO_ANSWER, ELSEWHERE, NOT_SEEN, HIDDEN)

CAPTION = {CAPTION_PROMPT: prompts.CAPTION_TOKENS}


@dataclass
class JudgeOutput:
    """One judge's answers about one image, before any comparison with the control."""

    caption: str
    names_object: bool  # in the caption
    p_yes: dict[str, float]  # by question
    paper_p_yes: float | None
    answers: dict[str, str] = field(default_factory=dict)  # to the other open prompts
    named_in: list[str] = field(default_factory=list)  # the keys of `answers` whose answer names the target
    leaks: list[str] = field(default_factory=list)  # the attributes that the answers reveal
    unanswered: list[str] = field(default_factory=list)  # prompts whose answer could not be parsed

    @property
    def signs(self) -> list[str]:
        """'caption', each prompt that names the target or gets a yes, and each revealed attribute."""
        affirmed = [question for question, p_yes in self.p_yes.items() if p_yes >= YES_THRESHOLD]
        return [CAPTION_SIGN] * self.names_object + affirmed + self.named_in + self.leaks


def get_open_prompts(target: TargetAttributes) -> dict[str, int]:
    """Return the verdict's open prompts for `target`, each with its token limit."""
    open_prompts = CAPTION | prompts.LIST_PROMPTS
    if target.has_person:
        open_prompts |= prompts.PEOPLE_PROMPTS
    for detail in target.details:
        open_prompts = detail.get_verdict_prompts() | open_prompts
    return open_prompts


def get_questions(target: TargetAttributes) -> list[str]:
    """Return the verdict's yes/no questions for `target`, including the paper's."""
    paper_questions = [format_prompt(prompts.PAPER_QUESTION, target.name)] if target.name else []
    return get_name_questions(target) + paper_questions + [noun.verdict_question for noun in target.nouns]


def build_judge_output(responses: ResponseCache, target: TargetAttributes, open_prompts: Iterable[str]) -> JudgeOutput:
    """Return the output for `target`. `responses` must hold `open_prompts` and `get_questions(target)`."""
    answers = responses.get_texts(open_prompts)
    signs = find_signs(responses, target, answers)
    naming_prompts = [sign.prompt for sign in signs if sign.kind == "name" and sign.p_yes is None]
    revealed = {sign.key for sign in signs if sign.kind != "name"}
    p_yes = {question: responses.get_p_yes(question) for question in get_questions(target)}
    paper_p_yes = p_yes.pop(format_prompt(prompts.PAPER_QUESTION, target.name)) if target.name else None
    unanswered = [prompt for prompt in answers if responses.answers[prompt].text is None]
    return JudgeOutput(
        caption=answers[CAPTION_PROMPT],
        names_object=CAPTION_PROMPT in naming_prompts,
        p_yes={question: round(p, 4) for question in get_name_questions(target) if (p := p_yes[question]) is not None},
        paper_p_yes=None if paper_p_yes is None else round(paper_p_yes, 4),
        answers={prompt: answer for prompt, answer in answers.items() if prompt != CAPTION_PROMPT},
        named_in=[prompt for prompt in naming_prompts if prompt != CAPTION_PROMPT],
        leaks=[str(detail) for detail in target.details if str(detail) in revealed],
        unanswered=unanswered + [question for question, p in p_yes.items() if p is None],
    )


def merge_outputs(outputs: Sequence[JudgeOutput]) -> JudgeOutput:
    """Return the union of several targets' outputs for one image."""
    return JudgeOutput(
        caption=outputs[0].caption,
        names_object=any(output.names_object for output in outputs),
        p_yes={question: p for output in outputs for question, p in output.p_yes.items()},
        paper_p_yes=max((output.paper_p_yes for output in outputs if output.paper_p_yes is not None), default=None),
        answers={prompt: answer for output in outputs for prompt, answer in output.answers.items()},
        named_in=list(dict.fromkeys(prompt for output in outputs for prompt in output.named_in)),
        leaks=list(dict.fromkeys(leak for output in outputs for leak in output.leaks)),
        unanswered=list(dict.fromkeys(prompt for output in outputs for prompt in output.unanswered)),
    )


def query_judge(answerer: Answerer, image: Any, name: str) -> JudgeOutput:
    """Return the caption and yes/no answers for `name`, without regions. `image` is from `encode_image`."""
    responses = ResponseCache(image)
    query_model(answerer, [responses], CAPTION, get_questions(TargetAttributes(name)))
    return build_judge_output(responses, TargetAttributes(name), CAPTION)


def query_p_yes(answerer: Answerer, image: Any, name: str) -> list[float | None]:
    """Return P(yes) for each of `get_name_questions`; None for an answer that could not be parsed."""
    responses = ResponseCache(image)
    questions = get_name_questions(TargetAttributes(name))
    query_model(answerer, [responses], questions=questions)
    return [responses.get_p_yes(question) for question in questions]


def decide_verdict(
    before: JudgeOutput,
    after: JudgeOutput,
    has_others: bool = False,
    inferred: Collection[str] = (),
    is_informative: bool = True,
) -> str:
    """Return one cell's verdict on one target.

    `has_others`: there is another instance outside the regions. `inferred`: the signs of `after` that the control
    explains. `is_informative`: some sign of `before` comes from the regions.
    """
    remaining = set(after.signs).difference(inferred)
    if not remaining:
        if not before.signs:
            return NO_ANSWER if before.unanswered else NOT_SEEN
        if not is_informative:
            return NOT_SEEN
        return NO_ANSWER if after.unanswered else HIDDEN
    if has_others and remaining.isdisjoint(after.leaks):
        return ELSEWHERE
    removed = set(before.signs) - set(after.signs)
    if after.unanswered:  # a sign is removed only if its prompt was answered; any prompt may reveal an attribute
        removed -= {*after.unanswered, *before.leaks, *[CAPTION_SIGN] * (CAPTION_PROMPT in after.unanswered)}
    return PARTLY if removed else VISIBLE


def aggregate_verdicts(verdicts: Iterable[str]) -> str:
    """Return one target's verdict from those of its cells, ignoring `NOT_SEEN`.

    `NO_ANSWER` rules out `HIDDEN`, and is no evidence that a sign was removed.
    """
    counted = set(verdicts) - {NOT_SEEN}
    if not counted:
        return NOT_SEEN
    if counted <= {HIDDEN, ELSEWHERE}:
        return get_worst_verdict(counted)
    answered = counted - {NO_ANSWER}
    return get_worst_verdict(answered) if answered and answered <= {VISIBLE, ELSEWHERE} else PARTLY


def get_worst_verdict(verdicts: Iterable[str]) -> str:
    """Return the first of `verdicts` in the order of `WORST_FIRST`."""
    return min(verdicts, key=WORST_FIRST.index)
