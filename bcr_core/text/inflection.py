"""Singulars, plurals and articles of lower-case nouns. In a compound, the last word is inflected."""

from functools import cache, lru_cache
from typing import Any

from bcr_core.text.resources import load_wordnet
from bcr_core.text.taxonomy import SENSE_OVERRIDES, is_material, is_noun

# WordNet does not record countability.
PLURAL_ONLY_NOUNS = set(
    "glasses sunglasses spectacles goggles binoculars headphones scissors jeans pants trousers shorts stairs".split()
)
MASS_NOUNS = set(
    """text writing handwriting lettering graffiti signage hair fur skin makeup clothing underwear jewellery jewelry
    luggage baggage furniture equipment cutlery money food fruit bread rice pasta meat cheese broccoli lettuce soup
    milk coffee tea juice wine beer blood smoke snow grass hay trash laundry traffic artwork cattle""".split()
)


@cache
def _load_engine() -> Any:
    import inflect

    engine = inflect.engine()
    engine.defan("suv|lcd|led|mp3|rv|8.*|11|18")
    return engine


@lru_cache(maxsize=65536)
def singularize(noun: str) -> str:
    """Return the singular: 'dogs' -> 'dog'. A singular, plural-only or unknown noun is returned unchanged."""
    if noun == "people":
        return "person"
    prefix, separator, last_word = noun.rpartition(" ")
    if separator:
        return "wine glass" if noun == "wine glasses" else f"{prefix} {singularize(last_word)}"
    if noun in PLURAL_ONLY_NOUNS or len(noun) < 3 or noun.endswith("ss"):
        return noun
    wordnet = load_wordnet()
    candidates = [form for form in wordnet._morphy(noun, "n") if is_noun(form)]  # morphy() returns only the first
    if noun.removesuffix("s") in SENSE_OVERRIDES and noun not in SENSE_OVERRIDES:
        return noun.removesuffix("s")
    # The most frequent candidate: "men" and "lens" are both entries, and so are "man" and "len".
    return max(candidates, key=lambda form: sum(lemma.count() for lemma in wordnet.lemmas(form, "n")), default=noun)


@lru_cache(maxsize=65536)
def pluralize(noun: str) -> str:
    """Return the plural: 'dog' -> 'dogs'."""
    last_word = noun.replace("-", " ").rpartition(" ")[2]
    if last_word in PLURAL_ONLY_NOUNS or len(last_word) < 2 or not last_word.isalpha():
        return noun
    return noun.removesuffix(last_word) + _load_engine().plural_noun(last_word)


def is_countable(noun: str) -> bool:
    """Return whether the singular `noun` takes an indefinite article."""
    return noun not in MASS_NOUNS | PLURAL_ONLY_NOUNS and (noun == "glass" or not is_material(noun))


@lru_cache(maxsize=1024)
def get_article(word: str) -> str:
    """Return 'a' or 'an', by the pronunciation of `word`."""
    return "an" if _load_engine().a(word).startswith("an ") else "a"
