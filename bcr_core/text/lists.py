"""Whether a typed name is one object ("black and white cat") or a list of objects ("person and dog")."""

import re

from bcr_core.text import taxonomy
from bcr_core.text.inflection import singularize
from bcr_core.text.names import POSTMODIFIER_STARTS, is_modifier

SEPARATOR = re.compile(r"((?:\s*(?:[,;&+/]|(?<![\w-])(?:and|or|plus|as well as)(?![\w-]))\s*)+)", re.IGNORECASE)
# Coordinations that name one object and that WordNet lacks.
FIXED_PAIRS = {("salt", "pepper"), ("mac", "cheese"), ("butter", "jelly"), ("cup", "saucer"), ("tv", "monitor")}


def split_names(raw_name: str) -> list[str]:
    """Return the names that `raw_name` lists: 'man, black and white cat' -> ['man', 'black and white cat']."""
    first, *rest = SEPARATOR.split(" ".join(raw_name.replace("_", " ").split()))
    names = [first]
    for separator, following in zip(rest[::2], rest[1::2], strict=True):
        if _is_one_name(names[-1], separator, following):
            names[-1] += separator + following
        else:
            names.append(following)
    return names


def _is_one_name(left: str, separator: str, right: str) -> bool:
    before, after = (re.findall(r"[\w'’]+", text.lower()) for text in (left, right))
    if not before or not after:
        return True
    last, first = before[-1], after[0]
    is_numeric = last.isdigit() and first.isdigit()
    if (
        separator[0] != " "
        and (separator == separator.strip() or "+" in separator)
        and (is_numeric or min(len(last), len(first)) == 1)
    ):  # "AT&T", "24/7"
        return True
    if separator.strip() == "&" and left.split()[-1].istitle() and right[0].isupper():  # "Ben & Jerry's"
        return not all(taxonomy.is_physical_object(word) and taxonomy.is_usually_noun(word) for word in (last, first))
    if (last, first) in FIXED_PAIRS or taxonomy.is_noun(f"{last} and {first}"):  # "fish and chips"
        return True
    if is_modifier(last) and is_modifier(first):  # "tall, thin man"
        return True
    if POSTMODIFIER_STARTS.intersection(before[1:]):  # "man in a suit and tie", but not "man in a suit and his dog"
        is_living = any(taxonomy.is_kind_of(singularize(after[-1]), category) for category in ("person", "animal"))
        return "of" in before or not is_living
    return False
