"""The words and tokens with which a language model would name an object."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from bcr_core.text import taxonomy
from bcr_core.text.inflection import pluralize
from bcr_core.text.names import get_head_nouns

Encode = Callable[[str], Sequence[int]]  # without special tokens
Decode = Callable[[list[int]], str]

# Words that imply a category without naming the object.
CATEGORY_HINTS = {
    "person": "he she his her him wearing dressed male female figure figures people".split(),
    "animal": "animal animals creature creatures pet pets".split(),
    "vehicle": ["vehicle", "vehicles"],
    "public transport": ["vehicle", "vehicles"],
}


def extract_vocabulary_words(tokens: Iterable[str]) -> frozenset[str]:
    """Return the lower-case `tokens` that start a word, without the marker of byte-level BPE or SentencePiece."""
    return frozenset(token[1:].lower() for token in tokens if token.startswith(("Ġ", "▁")) and token[1:].isalpha())


@lru_cache(maxsize=64)
def get_banned_words(name: str, vocabulary: frozenset[str]) -> frozenset[str]:
    """Return the lower-case single words that name the object or imply its category.

    Synonyms and hyponyms are limited to `vocabulary`: only whole tokens can be banned, and "person" has 13,000.
    """
    heads = get_head_nouns(name)
    words = {word for head in heads for word in taxonomy.filter_names_for(head, vocabulary)}
    words.update(form.rpartition(" ")[2] for head in heads for form in (head, pluralize(head)))
    hints = (
        hint for category, hints in CATEGORY_HINTS.items() if taxonomy.is_kind_of(heads[0], category) for hint in hints
    )
    return frozenset(words.union(hints))


def tokenize_words(words: Iterable[str], encode: Encode, decode: Decode) -> set[tuple[int, ...]]:
    """Return the token ids of each word after a space, in lower case and capitalised."""
    texts = {f" {spelling}" for word in words for spelling in (word, word.capitalize())}
    # A SentencePiece tokenizer gives the leading space a token of its own.
    return {tuple(token for token in encode(text) if decode([token]).strip()) for text in texts} - {()}


def get_banned_token_ids(words: Iterable[str], encode: Encode, decode: Decode) -> list[int]:
    """Return the ids of the tokens that equal one of `words`. A prefix, such as "to" of "toilet", is not banned."""
    return sorted(tokens[0] for tokens in tokenize_words(words, encode, decode) if len(tokens) == 1)


def find_token_indices(token_ids: Sequence[int], offsets: Iterable[int], decode: Decode) -> list[int]:
    """Return the sorted indices of the tokens that contain the character `offsets` of the decoded `token_ids`."""

    def get_end_offset(index: int) -> int:
        return len(decode(list(token_ids[: index + 1])))

    return sorted({bisect_right(range(len(token_ids)), offset, key=get_end_offset) for offset in offsets})
