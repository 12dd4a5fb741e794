import pytest

from bcr_core.text.lists import split_names

LISTS = """person and dog|person, dog|person & dog|person&dog|person + dog|person/dog|Person AND Dog|cat or dog
a man and his dog|a man & a dog|man, woman, and child|orange and apple|black cat and white dog|face; badge|tv/pc
man in a suit and his dog|James and Mary|person_and_dog|name badge and number plate|knife and fork"""
SINGLE_NAMES = """black and white cat
black & white cat|black/white cat|red, white and blue flag|fish and chips|fish & chips
salt and pepper shaker|tall, thin man|man in a suit and tie|woman with hat and scarf|AT&T logo|H&M bag|M&M's|A/C unit
24/7 sign|C++ book|Ben & Jerry's tub|knife-and-fork|sandwich|candle|dog,|striped and spotted scarf|$1,000 bill
photo of a man and a woman|peanut butter and jelly sandwich|door"""


@pytest.mark.parametrize("raw_name", LISTS.replace("\n", "|").split("|"))
def test_split_names_splits_a_list(raw_name):
    assert len(split_names(raw_name)) > 1


@pytest.mark.parametrize("raw_name", SINGLE_NAMES.replace("\n", "|").split("|"))
def test_split_names_keeps_a_single_name(raw_name):
    assert split_names(raw_name) == [raw_name]


def test_split_names_keeps_coordinated_modifiers():
    assert split_names("man, black and white cat, and a bus") == ["man", "black and white cat", "a bus"]
