"""The nouns of a model's answer, with their grammatical context."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from bcr_core.text import taxonomy
from bcr_core.text.inflection import singularize
from bcr_core.text.names import PARTITIVES
from bcr_core.text.resources import load_parser, load_wordnet
from bcr_core.text.taxonomy import is_color

Token = Any  # spaCy's

MAX_COMPOUND_LENGTH = 3
HEDGES = set("possibly perhaps maybe probably likely might may could resemble resembles resembling like".split())
REPORTING_VERBS = set("says reads shows depicts displays features contains includes appears written wearing".split())
IDIOM = re.compile(r"\b(?:(?:at|towards?|from|into|to|for|facing|faces) the camera|sense of \w+)", re.I)
# WordNet has a physical sense for these, but in a caption they refer to the image or to no particular object.
GENERIC_NOUNS = set(
    """image picture photo photograph snapshot scene background foreground backdrop view viewer subject setting object
    item thing piece part section side top bottom front back center centre middle edge corner surface area structure
    feature design body frame layer material base end line way place field element pattern reflection landscape
    atmosphere landmark quadrant mix launch facing game ground""".split()
)


@dataclass(frozen=True)
class Noun:
    """One occurrence of a noun or a dictionary compound in a text."""

    lemma: str  # lower case and singular
    span: tuple[int, int]  # character offsets
    is_modifier: bool  # "stone" in "a stone statue" or "made of stone"
    is_negated: bool  # "There is no dog"
    is_hedged: bool  # "possibly a dog"
    color: str | None
    phrase: str  # the lemma after its adjectives and noun modifiers: "red ball"


def split_words(text: str) -> list[str]:
    """Return the lower-case words and numbers of `text`, and each punctuation mark."""
    return re.findall(r"[^\W_]+(?:-[^\W_]+)*|[^\w\s]", text.lower())


def extract_content_words(text: str) -> list[str]:
    """Return the distinct lower-case words of `text` that are neither stop words nor generic. Yes and no count."""
    stop_words = load_parser().Defaults.stop_words - {"no"} | REPORTING_VERBS
    words = (word for word in split_words(text) if word[0].isalnum() and word not in stop_words)
    return list(dict.fromkeys(word for word in words if singularize(word) not in GENERIC_NOUNS))


def extract_objects(text: str, include_hedged: bool = True) -> dict[str, str | None]:
    """Return the physical objects that `text` says are there, with colours: 'a blue jacket' -> {'jacket': 'blue'}."""
    objects: dict[str, str | None] = {}
    for noun in filter(_is_stated_object, parse_nouns(text)):
        if include_hedged or not noun.is_hedged:
            objects[noun.lemma] = objects.get(noun.lemma) or noun.color
    return objects


def extract_noun_phrases(text: str) -> dict[str, str]:
    """Return the phrases of `extract_objects`' nouns, with their heads: 'two red balls' -> {'red ball': 'ball'}."""
    return {noun.phrase: noun.lemma for noun in parse_nouns(text) if _is_stated_object(noun)}


def _is_stated_object(noun: Noun) -> bool:
    is_stated = not noun.is_modifier and not noun.is_negated
    return is_stated and noun.lemma not in GENERIC_NOUNS and taxonomy.is_physical_object(noun.lemma)


@lru_cache(maxsize=8192)
def parse_nouns(text: str) -> tuple[Noun, ...]:
    """Return the nouns of `text` in order. It may be a list, a single word or a truncated sentence."""
    document = load_parser()(text.replace("’", "'"))
    idiom_ends = {match.end() for match in IDIOM.finditer(text)}
    nouns = []
    for first, last, lemma in _find_compounds(document):
        if not _is_used_as_noun(last, is_compound=first.i < last.i) or last.idx + len(last) in idiom_ends:
            continue
        following = _get_neighbor(last, 1)
        is_modifier = _is_material_phrase(last) or (following is not None and _is_modifier(last, following))
        color = next((token.lower_ for token in last.lefts if token.dep_ == "amod" and is_color(token.lower_)), None)
        span = first.idx, last.idx + len(last)
        modifiers = [token.lower_ for token in last.lefts if token.i < first.i and token.dep_ in ("amod", "compound")]
        phrase = " ".join([*modifiers, lemma])
        nouns.append(Noun(lemma, span, is_modifier, _is_negated(last), _is_hedged(last), color, phrase))
    return tuple(nouns)


def _find_compounds(document: Any) -> Iterator[tuple[Token, Token, str]]:
    """Yield the first token, last token and lemma of each longest dictionary compound, or else of each word."""
    end = len(document)
    compounds = []
    while end > 0:
        for start in range(max(end - MAX_COMPOUND_LENGTH, 0), end):
            words = [token.lower_ for token in document[start:end] if token.text != "-"]
            lemma = singularize(" ".join(words))
            is_candidate = all(
                token.text.isalnum() and not token.is_stop for token in (document[start], document[end - 1])
            )
            is_candidate = is_candidate and not is_color(words[0])  # WordNet's "white sheep" is another species
            # WordNet files "street sign" and its like as abstract.
            is_sign = lemma.endswith(" sign")
            if start == end - 1 or (is_candidate and taxonomy.is_noun(lemma) and not is_sign):
                break
        if len(lemma) > 1 and any(map(str.isalpha, lemma)):
            compounds.append((document[start], document[end - 1], lemma))
        end = start
    return reversed(compounds)


def _is_modifier(token: Token, following: Token) -> bool:
    lemma, following_lemma = singularize(token.lower_), singularize(following.lower_)
    if following.text == "-" or (lemma in PARTITIVES and following.lower_ == "of"):
        return True
    is_inflected_verb = load_wordnet().morphy(following.lower_, "v") not in (None, following.lower_)
    if following_lemma in PARTITIVES or (is_inflected_verb and not taxonomy.is_physical_object(following_lemma)):
        return False  # "pizza slices", "A baby stares"
    return token.dep_ in ("compound", "amod", "nmod") and _is_used_as_noun(following)


def _is_material_phrase(token: Token) -> bool:
    """Return whether `token` follows "made of"."""
    preposition = _get_phrase_heads(token)[-1].head
    return preposition.lower_ == "of" and preposition.head.lower_ == "made"


def _get_neighbor(token: Token, offset: int) -> Token | None:
    return token.nbor(offset) if 0 <= token.i + offset < len(token.doc) else None


def _is_used_as_noun(token: Token, is_compound: bool = False) -> bool:
    """Return whether `token` is a noun. WordNet corrects the tagger, which is unreliable on lists and captions."""
    lemma = singularize(token.lower_)
    previous, following = _get_neighbor(token, -1), _get_neighbor(token, 1)
    is_phrase_end = following is None or following.is_punct or following.pos_ in ("ADP", "AUX", "CCONJ", "VERB")
    is_phrase_end = is_phrase_end and (following is None or following.dep_ != "amod")
    if lemma != token.lower_ and following is not None and following.lower_ in ("a", "an", "the"):
        return not taxonomy.count_senses(lemma, "v")  # "A dog chases a ball."
    if is_color(lemma) and not is_compound and lemma == token.lower_:
        is_color_list = token.i + 2 < len(token.doc) and is_color(token.nbor(2).lower_) and not token.nbor().is_alpha
        is_color_list = is_color_list or any(is_color(conjunct.lower_) for conjunct in token.conjuncts)
        is_introduced = previous is None or previous.pos_ == "DET" or previous.text == "," or _is_partitive(token)
        if following is not None and singularize(following.lower_) in PARTITIVES:
            return True  # "orange slices"
        return is_introduced and is_phrase_end and not is_color_list and token.dep_ != "amod"
    if (
        token.pos_ in ("NOUN", "PROPN")
        or is_compound
        or (previous is not None and previous.pos_ == "NUM" and is_phrase_end)
    ):
        return True
    if token.is_stop or not taxonomy.is_noun(lemma):
        return lemma in taxonomy.SENSE_OVERRIDES  # "someone"
    if previous is not None and previous.pos_ == "DET" and not taxonomy.is_adjective(lemma):
        return not token.lower_.endswith("ing")
    is_phrase_start = previous is None or previous.is_punct or previous.is_space or previous.pos_ == "DET"
    if is_phrase_start and is_phrase_end and not token.lower_.endswith(("ing", "ed")):
        return taxonomy.is_usually_noun(lemma) or not taxonomy.is_adjective(lemma) or token.pos_ == "VERB"
    return not taxonomy.is_adjective(lemma) and not taxonomy.count_senses(lemma, "v") and lemma == token.lower_


def _is_partitive(token: Token) -> bool:
    """Return whether `token` follows a phrase such as "slice of"."""
    return token.i > 1 and token.nbor(-1).lower_ == "of" and singularize(token.nbor(-2).lower_) in PARTITIVES


def _get_phrase_heads(token: Token) -> list[Token]:
    """Return `token` and the tokens that it is a modifier or a conjunct of, innermost first."""
    heads = [token]
    while heads[-1].dep_ in ("compound", "conj") and heads[-1].head.pos_ != "VERB":
        heads.append(heads[-1].head)
    return heads


def _is_negated(token: Token) -> bool:
    heads = _get_phrase_heads(token)
    dependents = {child.lower_ for child in token.children}
    siblings = {child.lower_ for child in token.head.children}
    if token.dep_ == "conj" and "or" not in siblings and ("but" in siblings or dependents & {"a", "an"}):
        return bool(dependents & {"no", "not"})  # "no cat but a dog"
    negations = (child for head in heads for child in head.lefts if child.lower_ in ("no", "not", "neither"))
    if any(not negation.nbor().is_punct for negation in negations):  # not the answer "No, a dog."
        return True
    role, governor = heads[-1].dep_, heads[-1].head
    if role == "pobj":
        is_evidence = governor.lower_ == "of" and singularize(governor.head.lower_) in ("sign", "trace", "evidence")
        return governor.lower_ == "without" or (is_evidence and _is_negated(governor.head))
    if not any(child.dep_ == "neg" for child in governor.children):
        return False
    if role in ("nsubj", "nsubjpass"):  # "The dog is not visible", but not "The dog is not running"
        return any(word.lower_ in ("visible", "present", "shown") for word in (governor, *governor.children))
    return role in ("dobj", "attr") and "the" not in dependents


def _is_hedged(token: Token) -> bool:
    for head in (token, *token.ancestors):
        if head.lower_ in HEDGES or any(child.lower_ in HEDGES for child in head.lefts):
            return True
    phrase_start = _get_neighbor(_get_phrase_heads(token)[-1].left_edge, -1)
    return phrase_start is not None and phrase_start.lower_ in HEDGES
