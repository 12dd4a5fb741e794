"""Which targets are text, so that OCR counts for them."""

import re
from collections.abc import Sequence

from bcr_core.evaluation.attributes import PromptAnswer, TargetAttributes
from bcr_core.text.inflection import singularize
from bcr_core.text.mentions import find_mentions

TEXT_NOUNS = frozenset(
    """address badge banner barcode bill billboard book boarding caption card certificate cheque code contract date
    display document email envelope form graffiti id inscription invoice label lanyard laptop letter lettering licence
    license logo menu message monitor name nameplate nametag newspaper note notice number numberplate page paper pass
    passport password phone pin placard plaque plate poster prescription qr receipt registration screen screenshot sign
    signage signature signpost smartphone sticker subtitle tablet tag television text ticket timestamp title tv username
    watermark whiteboard blackboard word writing handwriting""".split()
)
READING_WORDS = TEXT_NOUNS | {"digit", "quote", "read", "say", "spell", "transcribe", "written", "printed"}


def is_text_target(target: TargetAttributes, prompts: Sequence[str], is_only_target: bool) -> bool:
    """Return whether the target is text by its name, by what the named model reads in it, or by one of `prompts`.

    Among several targets, a prompt applies to those that it mentions and to those that have no name.
    """
    is_read = any(isinstance(detail, PromptAnswer) and detail.is_text for detail in target.details)
    if target.has_text or is_read or _has_any_word(target.name or "", TEXT_NOUNS):
        return True
    return any(
        _has_any_word(prompt, READING_WORDS)
        and (is_only_target or not target.name or find_mentions(prompt, target.name))
        for prompt in prompts
    )


def _has_any_word(text: str, words: frozenset[str]) -> bool:
    return any(word in words or singularize(word) in words for word in re.findall(r"[a-z]+", text.lower()))
