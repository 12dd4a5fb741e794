"""Object names as users type them. A name is a fragment that a sentence parser misreads, so only WordNet is used."""

import re
from collections.abc import Sequence
from functools import lru_cache

from bcr_core.errors import InputError
from bcr_core.text import taxonomy
from bcr_core.text.inflection import get_article, is_countable, singularize
from bcr_core.text.resources import load_wordnet

MAX_NAME_LENGTH = 60

DETERMINERS = set("a an the my our your his her its their this that these those some all both two three four".split())
POSTMODIFIER_STARTS = set(
    """of in on at to with without by near beside behind under over above below inside outside next from for between
    that which who""".split()
)
CONJUNCTIONS = {"and", "or", "&"}
PARTITIVES = set("slice piece half part pair couple group crowd herd flock bunch pile stack row set".split())
DEPICTIONS = set("photo photograph picture image portrait painting drawing poster statue model reflection".split())
# Dataset labels that omit a space.
LABEL_ALIASES = {noun.replace(" ", ""): noun for noun in taxonomy.SENSE_OVERRIDES if " " in noun} | {"tvmonitor": "tv"}


def parse_name(raw_name: object) -> str:
    """Return the normalised name: 'The Dogs ' -> 'dog'. A proper name keeps its case and number: 'Adidas'."""
    if not isinstance(raw_name, str) or not re.search(r"[^\W\d_]", raw_name):
        raise InputError("The object has no name; say what it is, for example 'dog'.")
    if len(raw_name.strip()) > MAX_NAME_LENGTH:
        raise InputError(f"The object's name is over {MAX_NAME_LENGTH} characters; use a word or two, such as 'dog'.")
    words = raw_name.replace("_", " ").strip().strip(" .,!?\"'“”‘’").replace("’", "'").split()
    while len(words) > 1 and words[0].lower() in DETERMINERS:
        del words[0]
    words = [word.lower() if _is_common_word(word.lower()) else word for word in words]
    end = _find_head_end(words)
    if words[end - 1].islower() and CONJUNCTIONS.isdisjoint(words[max(end - 2, 0) : end]):
        words[:end] = [singularize(" ".join(words[:end]))]
    name = " ".join(words)
    return LABEL_ALIASES.get(re.sub(r"[-/ ]", "", name.lower()).removesuffix("s"), name)


def _is_common_word(word: str) -> bool:
    """Return whether `word` is a function word, or in WordNet in lower case other than as a rare noun."""
    if word in DETERMINERS | POSTMODIFIER_STARTS | CONJUNCTIONS or word.endswith("ing"):
        return True
    noun = singularize(word.removesuffix("'s"))
    is_lower_case = any(noun in sense.lemma_names() for sense in taxonomy.count_senses(noun))
    return is_lower_case or noun in taxonomy.SENSE_OVERRIDES or is_modifier(word)


def is_modifier(word: str) -> bool:
    """Return whether the lower-case `word` is an adjective and not usually the noun for an object."""
    return taxonomy.is_adjective(word) and not (taxonomy.is_usually_noun(word) and taxonomy.is_physical_object(word))


def _find_head_end(words: Sequence[str]) -> int:
    """Return the index after the head noun: 2 for 'old man riding a horse'."""
    words = [word.lower() for word in words]
    for index, word in enumerate(words[1:], 1):
        previous = words[index - 1]
        if word in POSTMODIFIER_STARTS or word[0] in "(#" or (word.isdigit() and index == len(words) - 1):
            return index
        is_participle = word.endswith(("ing", "ed")) and load_wordnet().morphy(word, "v") not in (None, word)
        is_compound = taxonomy.is_noun(f"{previous} {word}")  # "oil painting"
        if index + 1 < len(words) and not taxonomy.is_kind_of(singularize(previous), "person"):
            is_compound |= taxonomy.is_noun(f"{word} {words[index + 1]}")  # "kitchen dining table"
        is_after_object = taxonomy.is_physical_object(singularize(previous)) and not is_modifier(previous)
        if is_participle and is_after_object and not is_compound:
            following = words[index + 1 : index + 2]
            if word.endswith("ing") or set(following) <= DETERMINERS | POSTMODIFIER_STARTS:
                return index
    return len(words)


@lru_cache(maxsize=4096)
def get_head_nouns(name: str) -> tuple[str, ...]:
    """Return the nouns that `name` is about, the main one first: 'red dog on a bed' -> dog; 'cup of tea' -> both."""
    words = re.sub(r"-(and|or)-", r" \1 ", name.lower()).split()
    end = _find_head_end(words)
    *conjuncts, last = re.split(r" (?:and|or|&) ", " ".join(words[:end]))
    phrases = [last, *(phrase for phrase in conjuncts if not is_modifier(phrase.rpartition(" ")[2]))]
    heads = tuple(_find_compound(singularize(phrase).split()) for phrase in phrases)
    if words[end : end + 1] != ["of"] or len(words) == end + 1:
        return heads
    contents = get_head_nouns(" ".join(words[end + 1 :]))
    if heads[0] in PARTITIVES:
        return contents
    return heads + contents if heads[0] in DEPICTIONS or words[end + 1] not in DETERMINERS else heads


def _find_compound(words: Sequence[str]) -> str:
    """Return the longest suffix of `words` that is a physical object, or else the last word."""
    starts = (start for start in range(len(words)) if not taxonomy.is_color(words[start]))  # not "white sheep"
    suffixes = (" ".join(words[start:]) for start in starts)
    return next(filter(taxonomy.is_physical_object, suffixes), words[-1])


@lru_cache(maxsize=4096)
def add_article(name: str) -> str:
    """Return `name` as it stands in a question: 'an owl', 'a Nike logo', but 'hair', 'James', "Ann's car"."""
    words = name.split()
    phrase = words[: _find_head_end(words)]
    first, head = phrase[0], phrase[-1]
    is_acronym = len(phrase) == 1 and head.isupper() and len(head) <= 3
    is_proper = first[0].isupper() and (head[0].isupper() or first.endswith("'s")) and not is_acronym
    is_unknown_plural = head.islower() and head.endswith("s") and not taxonomy.is_noun(head)
    if is_proper or is_unknown_plural or not is_countable(head) or CONJUNCTIONS.intersection(phrase[-2:-1]):
        return name
    return f"{get_article(first)} {name}"
