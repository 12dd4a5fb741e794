import pytest

from bcr_core.text.token_bans import extract_vocabulary_words, get_banned_token_ids, get_banned_words


def test_banned_words_cover_the_head_noun_and_its_hyponyms_in_the_vocabulary():
    vocabulary = extract_vocabulary_words("Ġpuppies ĠDalmatian poodle Ġmotorcycle Ġon Ġcat".split())
    words = get_banned_words("dog on a motorcycle", vocabulary)
    assert {"dog", "dogs", "puppies", "dalmatian", "pet"} <= words
    assert words.isdisjoint({"motorcycle", "on", "cat", "poodle"})


def test_banned_words_of_a_man_cover_any_person():
    assert {"men", "nurses", "people", "he"} <= get_banned_words("man", frozenset(["nurses"]))


@pytest.mark.parametrize(
    ("name", "banned"), [("toilet", []), ("snowboard", []), ("carrot", []), ("backpack", []), ("car", ["▁car", "▁Car"])]
)
def test_ban_excludes_prefixes_with_sentencepiece_tokenizer(name, banned):
    pieces = ["▁", *"▁to ▁To ilet ▁snow ▁Snow board ▁car ▁Car rot ▁back ▁Back pack".split()]
    pieces += "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

    def encode(text):
        text, tokens = "▁" + text.replace(" ", "▁"), []
        while text:
            piece = max((piece for piece in pieces if text.startswith(piece)), key=len)
            tokens.append(pieces.index(piece))
            text = text.removeprefix(piece)
        return tokens

    def decode(tokens):
        return "".join(pieces[token] for token in tokens).replace("▁", " ").removeprefix(" ")

    words = get_banned_words(name, extract_vocabulary_words(pieces))
    assert [pieces[token] for token in get_banned_token_ids(words, encode, decode)] == banned
