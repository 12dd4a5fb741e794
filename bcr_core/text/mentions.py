"""Whether a text names an object."""

import re
from collections.abc import Iterable
from functools import lru_cache

from bcr_core.text import taxonomy
from bcr_core.text.inflection import pluralize
from bcr_core.text.names import get_head_nouns
from bcr_core.text.parsing import GENERIC_NOUNS, Noun, extract_objects, parse_nouns

Span = tuple[int, int]


@lru_cache(maxsize=16384)
def find_mentions(text: str, name: str) -> tuple[Span, ...]:
    """Return the character spans of `text` that name the object `name`. A hedged mention counts; a negated one not."""
    spans: set[Span] = set()
    for head in get_head_nouns(name):
        if taxonomy.is_physical_object(head):
            spans.update(noun.span for noun in parse_nouns(text) if not noun.is_negated and _is_mention(noun, head))
        else:  # a proper name, or a noun that WordNet lacks
            negated_ends = {noun.span[1] for noun in parse_nouns(text) if noun.is_negated}
            spans.update(span for span in find_literal_mentions(text, head) if span[1] not in negated_ends)
    return tuple(sorted(spans))


def _is_mention(noun: Noun, target: str) -> bool:
    if noun.is_modifier:  # "a dog show" names a dog; "a glass door" and "a baby elephant" name no glass or person
        is_attribute = taxonomy.is_adjective(noun.lemma) or taxonomy.is_material(noun.lemma)
        if is_attribute or taxonomy.is_kind_of(noun.lemma, "person"):
            return False
    if noun.lemma in GENERIC_NOUNS:
        return noun.lemma == target
    if taxonomy.is_name_for(noun.lemma, target):
        return True
    if noun.lemma.rpartition(" ")[0] == target:  # "toilet seat", but not "toilet paper"
        return taxonomy.is_part_of(noun.lemma, target)
    return noun.lemma == target.rpartition(" ")[2] and taxonomy.is_kind_of(target, noun.lemma)  # "computer keyboard"


def find_literal_mentions(text: str, name: str) -> list[Span]:
    """Return the spans of the words of `name` itself, singular or plural, ignoring case, hyphens and a possessive."""
    forms = {name.lower(), pluralize(name.lower()), name.lower().replace("'", ""), name.lower().removesuffix("'s")}
    patterns = (
        "[- ]?".join(map(re.escape, re.split("[- ]", form)))
        for form in sorted(filter(None, forms), key=len, reverse=True)
    )
    matches = re.finditer(rf"(?<!\w)(?:{'|'.join(patterns)})(?!\w)", text.replace("’", "'"), re.I)
    return [match.span() for match in matches if match[0]]


def find_new_objects(caption: str, reference_texts: Iterable[str]) -> list[str]:
    """Return the objects that `caption` asserts and that no reference text accounts for, by name or as a part.

    These are candidates for inventions: the original image may show an object that its descriptions omit.
    """
    known = {noun.lemma for text in reference_texts for noun in parse_nouns(text) if not noun.is_negated}
    known -= GENERIC_NOUNS
    return [
        noun
        for noun in extract_objects(caption, include_hedged=False)
        if not taxonomy.is_scene(noun)
        and not any(taxonomy.is_name_for(other, noun) or taxonomy.is_part_of(noun, other) for other in known)
    ]
