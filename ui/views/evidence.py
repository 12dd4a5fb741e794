"""The prompts and answers that decided a result's verdict."""

from dataclasses import dataclass
from typing import Literal

from bcr_core.evaluation.evidence import CAPTION_SIGN, YES_THRESHOLD, Evidence
from bcr_core.evaluation.grid import AS_SAVED
from bcr_core.evaluation.verdict import JudgeOutput
from bcr_core.pipelines.result import Result
from bcr_core.text.prompts import CAPTION_PROMPT

Outcome = Literal["leak", "removed", "inferred"]
OUTCOME_ORDER = ("leak", "removed", "inferred")


@dataclass(frozen=True)
class AnswerPair:
    """One judge's answers to one prompt, on the original and on the saved file."""

    outcome: Outcome
    judge: str
    prompt: str  # empty for OCR and the barcode decoder
    before: str  # empty if the result does not store it
    after: str
    transform: str = AS_SAVED
    control: str = ""  # the answer with the target removed, if it was asked


def list_answer_pairs(result: Result) -> list[AnswerPair]:
    """Return a pair for each judge and prompt that revealed a target in either image, the most decisive first."""
    pairs = [_build_pair(result, item, "leak") for item in sorted(result.evidence, key=_is_transformed)]
    pairs += [_build_pair(result, item, "inferred") for item in result.inferred if not _is_transformed(item)]
    for name, judge in result.judges.items():
        remaining_prompts = _list_revealing_prompts(judge.after)
        for prompt in _list_revealing_prompts(judge.before):
            outcome: Outcome = "leak" if prompt in remaining_prompts else "removed"
            pairs.append(
                AnswerPair(outcome, name, prompt, _get_answer(judge.before, prompt), _get_answer(judge.after, prompt))
            )
    unique_pairs: dict[tuple[str, str], AnswerPair] = {}
    for pair in pairs:
        unique_pairs.setdefault((pair.judge, pair.prompt), pair)
    return sorted(unique_pairs.values(), key=lambda pair: OUTCOME_ORDER.index(pair.outcome))


def _is_transformed(item: Evidence) -> bool:
    return item.sharing != AS_SAVED


def _build_pair(result: Result, item: Evidence, outcome: Outcome) -> AnswerPair:
    judge = result.judges.get(item.judge)
    before = _get_answer(judge.before, item.prompt) if judge else ""
    after = item.answer if item.p_yes is None else _format_p_yes(item.p_yes)
    control = "" if item.control_p_yes is None else _format_p_yes(item.control_p_yes)
    return AnswerPair(outcome, item.judge, item.prompt, before, after, item.sharing, control)


def _list_revealing_prompts(output: JudgeOutput) -> list[str]:
    """Return the prompts whose answers name or affirm a target: the caption, other open prompts, then questions."""
    questions = sorted(output.p_yes, key=output.p_yes.__getitem__, reverse=True)
    affirmed = [question for question in questions if output.p_yes[question] >= YES_THRESHOLD]
    return [CAPTION_PROMPT] * (CAPTION_SIGN in output.signs) + output.named_in + affirmed


def _get_answer(output: JudgeOutput, prompt: str) -> str:
    if prompt in output.p_yes:
        return _format_p_yes(output.p_yes[prompt])
    return output.caption if prompt == CAPTION_PROMPT else output.answers.get(prompt, "")


def _format_p_yes(p_yes: float) -> str:
    return f"{'Yes' if p_yes >= YES_THRESHOLD else 'No'}, with P(yes) = {p_yes:.2f}."
