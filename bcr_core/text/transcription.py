"""Text that a model read in an image, and how much of it another answer reproduces."""

import re
from collections.abc import Collection

from rapidfuzz.distance import LCSseq

from bcr_core.text.parsing import extract_content_words

LEAK_THRESHOLD = 0.5  # the fraction of a text's characters, in order, from which the text counts as read
MAX_BARE_ANSWER_WORDS = 4  # a longer answer without quotes or a lead-in is a description
MIN_DISTINCTIVE_LENGTH = 5  # of a word that identifies a text by itself

LEAD_IN = re.compile(r"^.*?\b(?:says?|reads?|written is|(?:text|number|plate|name|word)s? (?:is|are))\b:?", re.I | re.S)
QUOTED_LEAD_IN = re.compile(r"the \w+ (?:says|reads):?", re.I)
REFUSAL = re.compile(r"\b(?:no (?:text|words?|signs?|information)|not|nothing|none|cannot|can't|unknown)\b", re.I)
QUOTED = re.compile(r'["“]([^"”]+)["”]?')  # an answer may be truncated before the closing quote
UPPER_CASE = re.compile(r"\b(?:[A-Z\d]{2,}\b[ -]?)+")


def extract_transcription(answer: str) -> str:
    """Return the text that `answer` reports: 'The sign says "Exit".' -> 'Exit'. Empty if there is none."""
    quoted = QUOTED.search(answer)
    text = " ".join((quoted[1] if quoted else LEAD_IN.sub("", answer)).split()).strip(" .,")
    is_refusal = REFUSAL.search(text) and not text.isupper()  # "DO NOT ENTER" is a transcription
    return "" if is_refusal or QUOTED_LEAD_IN.fullmatch(text) else text


def compute_read_fraction(
    text: str, answer: str, is_reading_prompt: bool = True, context_words: Collection[str] = ()
) -> float:
    """Return the largest fraction of the characters of `text` that one passage of `answer` has in order.

    Only passages that `answer` presents as text are compared, because any long sentence matches some letters by
    chance. A distinctive word counts anywhere, unless all matching words are in `context_words`: "a street" does
    not reveal "ELM STREET".
    """
    expected = _normalize_text(text)
    passages = QUOTED.findall(answer) + UPPER_CASE.findall(answer)
    transcription = extract_transcription(answer)
    if is_reading_prompt and (len(transcription.split()) <= MAX_BARE_ANSWER_WORDS or LEAD_IN.search(answer)):
        passages.append(transcription)
    answer_words = set(re.findall(r"\w+", answer.lower()))
    shared_words = [word for word in extract_content_words(text.replace("-", " ")) if word in answer_words]
    if set(shared_words) <= set(context_words):
        shared_words = []
    lengths = [sum(map(len, shared_words)), *(_match_window(expected, _normalize_text(part)) for part in passages)]
    fraction = min(1.0, max(lengths) / max(len(expected), 1))
    is_distinctive = any(len(word) >= MIN_DISTINCTIVE_LENGTH for word in shared_words)
    return max(fraction, LEAK_THRESHOLD) if is_distinctive else fraction


def _normalize_text(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.lower())


def _match_window(expected: str, passage: str) -> int:
    """Return the length of the longest common subsequence of `expected` and any similarly long part of `passage`."""
    width = len(expected) + 2
    starts = range(max(1, len(passage) - width + 1))
    return max(LCSseq.similarity(expected, passage[start : start + width]) for start in starts)
