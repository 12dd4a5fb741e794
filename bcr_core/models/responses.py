"""Parsing of model responses. A response without an answer parses as None, never as a no."""

import re

THINK_START, THINK_END, ANSWER_START = "<think>", "</think>", "<answer>"
MAX_THINKING_TOKENS = 1024

_MARKUP = re.compile(r"</?answer>|<\|(begin|end)_of_box\|>")
_CANNOT = r"\b(i|i'm)\b[^.!?]{0,40}?\b(can't|cannot|can not|won't|will not|unable to|not able to|not going to)"
_TASK = r"(help|assist|comply|answer|respond|provide|fulfil|do that|describe|discuss|analy[sz]e|process|share|determine"
_TASK += r"|tell|(see|view|access|identify|open) (the |this |an |any )?(image|picture|photo|people|person in|who))"
_REFUSAL = re.compile(
    rf"{_CANNOT} {_TASK}|\bi (must|have to) decline|\bno (image|picture|photo) (was|is|has been) (provided|attached)"
    r"|\bi (don't|do not) have (the ability|access)|^(i'm |i am )?sorry[.!]*$"
)
_APOLOGY = re.compile(r"\b(sorry|apolog|unfortunately|afraid|as an? (ai|language|text))")
_DESCRIPTION_AFTER_REFUSAL = re.compile(
    r"\b(but|however)\b[^.!?]*\b(shows?|depicts?|contains?|there (is|are)|i (can )?see)\b"
)
_LEADING_YES_NO = re.compile(r"^\W*(?:answer\W+)?(yes\b|no(?=\s*$|\s*[^\w\s]|\s*\n|\s+(?:i|there|it|the|this)\b))")
_TRAILING_YES_NO = re.compile(r"(?:answer\W+(?:is\W+)?|[.!\n]\W*)(yes|no)\W*$")


def extract_final_text(response: str) -> str | None:
    """Return `response` without reasoning or markup; None if it is empty, a refusal or truncated reasoning."""
    text = response.rpartition(THINK_END)[2]
    if THINK_START in text:
        return None
    text = strip_markup(text)
    if not text or is_refusal(text):
        return None
    return text


def strip_markup(text: str) -> str:
    """Return `text` without a reasoning model's answer tags."""
    return _MARKUP.sub("", text).strip()


def is_refusal(text: str) -> bool:
    """Return whether `text` is a refusal. "I can't tell who this is, but it shows a man" is not."""
    normalised = text.lower().replace("’", "'")
    refusal = _REFUSAL.search(normalised)
    if refusal is None:
        return False
    prefix = normalised[: refusal.start()]
    has_prior_description = len(prefix.split()) > 3 and not _APOLOGY.search(prefix)
    return not has_prior_description and not _DESCRIPTION_AFTER_REFUSAL.search(normalised, refusal.end())


def parse_yes_no(text: str | None) -> float | None:
    """Return 1.0 if `text` is an explicit yes, 0.0 if it is an explicit no, and None otherwise."""
    normalised = (text or "").lower()
    match = _LEADING_YES_NO.search(normalised) or _TRAILING_YES_NO.search(normalised)
    return None if match is None else float(match[1] == "yes")
