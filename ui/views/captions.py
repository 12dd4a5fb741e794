"""Caption formatting: truncation marks, excerpts and highlighted mentions."""

import re
import textwrap
from collections.abc import Iterable
from functools import lru_cache

from bcr_core.text.categories import COCO_CATEGORIES, find_coco_category
from bcr_core.text.mentions import find_mentions

SENTENCE_END = re.compile(r"[.!?。][\"'”’)]*$")
SENTENCE_BOUNDARY = re.compile(r"(?<=[.!?])\s+")
EXCERPT_CHARACTERS = 100
CaptionSpan = tuple[str, str]  # text, and its CSS class: "target", "new" or ""


def add_ellipsis(caption: str) -> str:
    """Return `caption` with an ellipsis appended if it does not end in a complete sentence. No word is removed."""
    caption = caption.strip()
    return caption if not caption or SENTENCE_END.search(caption) else caption.rstrip(",;:") + "\N{NO-BREAK SPACE}…"


@lru_cache(maxsize=512)
def highlight_mentions(caption: str, targets: tuple[str, ...], invented: tuple[str, ...] = ()) -> list[CaptionSpan]:
    """Split `caption` into spans, with a CSS class on mentions of `targets` and of `invented` objects."""
    caption = add_ellipsis(caption)
    css_classes = {character_range: "new" for name in invented for character_range in find_mentions(caption, name)}
    css_classes |= {character_range: "target" for name in targets for character_range in find_mentions(caption, name)}
    spans = []
    offset = 0
    for (start, end), css_class in sorted(css_classes.items()):
        if start >= offset:
            spans += [(caption[offset:start], ""), (caption[start:end], css_class)]
            offset = end
    return [*spans, (caption[offset:], "")]


@lru_cache(maxsize=512)
def extract_excerpt(caption: str, targets: tuple[str, ...]) -> list[CaptionSpan]:
    """Return a highlighted excerpt of at most `EXCERPT_CHARACTERS` that contains the first mention of a target."""
    sentences = SENTENCE_BOUNDARY.split(caption.strip())
    lines = [line for sentence in sentences for line in textwrap.wrap(sentence, EXCERPT_CHARACTERS)] or [""]
    line = next((line for line in lines if any(find_mentions(line, name) for name in targets)), lines[0])
    return highlight_mentions(line if line is lines[0] else f"…\N{NO-BREAK SPACE}{line}", targets)


def list_lost_objects(before: str, after: str, targets: Iterable[str]) -> list[str]:
    """Return the object classes, excluding `targets`, that are mentioned in `before` but not in `after`."""
    return sorted(_find_objects(before) - _find_objects(after) - {find_coco_category(name) for name in targets})


@lru_cache(maxsize=512)
def _find_objects(caption: str) -> frozenset[str]:
    return frozenset(class_name for class_name in COCO_CATEGORIES if find_mentions(caption, class_name))
