import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bcr_core.errors import InputError
from bcr_core.text.categories import COCO_CATEGORIES, find_coco_category, is_narrower_than_category
from bcr_core.text.inflection import singularize
from bcr_core.text.mentions import find_mentions
from bcr_core.text.names import add_article, parse_name
from bcr_core.text.token_bans import get_banned_words
from tests.text.test_mentions import parse_rows

QUESTION_FORMS = """
The Dog > a dog | dogs > a dog | an owl > an owl | People > a person | women > a woman | buses > a bus | bus > a bus
wine glasses > a wine glass | puppies > a puppy | fire_hydrants > a fire hydrant | knives > a knife | ties > a tie
skis > a ski | benches > a bench | two Cats > a cat | hoodies > a hoodie | cameras > a camera | taxis > a taxi
children > a child | geese > a goose | cacti > a cactus | lens > a lens | dress > a dress | walruses > a walrus
stethoscopes > a stethoscope | Lighthouses > a lighthouse | RED CAR > a red car | Hot Dogs > a hot dog | TV > a tv
unicorn > a unicorn | umbrella > an umbrella | hourglass > an hourglass | SUV > an SUV | x-ray > an x-ray | ewe > a ewe
James > James | Mercedes > Mercedes | Adidas > Adidas | McDonald's > McDonald's | McDonald’s > McDonald's
Charles > Charles | Starbucks > Starbucks | Texas > Texas | Levi's > Levi's | Alice > Alice | Mr Jones > Mr Jones
james > james | adidas > adidas | mercedes > mercedes | thomas > thomas | Los Angeles > Los Angeles
red Mercedes > a red Mercedes | Nike logos > a Nike logo | Adidas shoes > an Adidas shoe | Ann's car > Ann's car
man's face > a man's face | ID card > an id card | BMW > a BMW | iPhone > an iphone | Sleeping Dog > a sleeping dog
text > text | Hair > hair | long hair > long hair | glasses > glasses | reading glasses > reading glasses
jeans > jeans | scissors > scissors | luggage > luggage | graffiti > graffiti | sheep > a sheep | deer > a deer
fish and chips > fish and chips | black and white cats > a black and white cat | piece of paper > a piece of paper
men on motorcycles > a man on motorcycles | bag of chips > a bag of chips | man in glasses > a man in glasses
text on the sign > text on the sign | dogs sleeping on a bed > a dog sleeping on a bed | specimen > a specimen
tvmonitor > a tv | tv/monitor > a tv | diningtable > a dining table | pottedplant > a potted plant
TrafficLight > a traffic light | teddy-bear > a teddy bear | licenseplate > a license plate
pottedplants > a potted plant | abacus > an abacus | t-shirts > a t-shirt
"""


@pytest.mark.parametrize(("raw_name", "expected"), parse_rows(QUESTION_FORMS))
def test_parse_name_and_add_article(raw_name, expected):
    name = parse_name(raw_name)
    assert add_article(name) == expected
    assert parse_name(name) == name


@pytest.mark.parametrize("raw_name", [None, "", "  ", "123", "x" * 61])
def test_parse_name_rejects_invalid_names(raw_name):
    with pytest.raises(InputError):
        parse_name(raw_name)


@pytest.mark.parametrize(
    ("noun", "expected"), parse_rows("towers > tower | men > man | glasses > glasses | tennis > tennis | is > is")
)
def test_singularize(noun, expected):
    assert singularize(noun) == expected


@settings(deadline=None, derandomize=True, max_examples=50)
@given(st.lists(st.sampled_from("a of and or the dog red 's - ( . {} é 狗 s 2 on & Ab".split()), max_size=5))
def test_name_is_rejected_or_usable(words):
    try:
        name = parse_name(" ".join(words))
    except InputError:
        return
    assert name in add_article(name) and get_banned_words(name, frozenset())
    assert not find_mentions("", name)


def test_every_coco_category_maps_to_itself_and_is_mentioned():
    for category in COCO_CATEGORIES:
        name = parse_name(category)
        assert find_coco_category(name) == category and not is_narrower_than_category(name)
        assert find_mentions(f"There is {add_article(name)}.", name)


def test_find_coco_category_returns_hypernym():
    names = ["red fire engine", "table", "van", "white sheep", "sign", "tree"]
    assert list(map(find_coco_category, names)) == ["truck", "dining table", "truck", "sheep", None, None]


def test_is_narrower_than_category():
    assert list(map(is_narrower_than_category, ["woman", "black sheep", "sofa", "tree"])) == [True, True, False, False]


def test_importing_names_loads_no_language_library():
    code = "import sys, bcr_core.text.lists; sys.exit(bool({'spacy', 'nltk', 'inflect'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0
