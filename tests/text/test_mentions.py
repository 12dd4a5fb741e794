import pytest

from bcr_core.text.mentions import find_mentions, find_new_objects
from bcr_core.text.names import parse_name
from bcr_core.text.parsing import extract_objects
from bcr_core.text.taxonomy import is_part_of


def parse_rows(table):
    return [tuple(map(str.strip, row.split(">"))) for row in table.strip().replace("\n", "|").split("|")]


NAMED = """
a dalmatian > dog | a nurse > person | a pistol > gun | A bird. > penguin | Bears, fence. > bear | No, a dog. > dog
There is no cat but a dog. > dog | The dog is not running. > dog | It is possibly a dog. > dog | Orange > orange
The man is smiling. > man on a motorcycle | Two hot dogs. > hot dog | A red hydrant. > fire hydrant
An ADIDAS shirt. > Adidas | A pizza. > slice of pizza | A baby elephant. > elephant | A bike. > bicycle
A boxer. > dog | A street sign. > sign
A van. > truck | A tram. > train | A ram. > sheep | A parasol. > umbrella | A basin. > sink | A glass. > wine glass
Two Women and a child. > person | A kitten's bowl. > cat | Scooters in a row. > motorcycle | Three persons. > person
A red hydrant. > fire hydrant | A camera on a desk. > polaroid camera | A hot dog and a dog. > dog
Two hot dogs. > hot dog | A hot-dog. > hot dog | A teddy bear. > teddy bear | A baby elephant. > elephant
A toilet bowl. > toilet | A train station. > station | A sea lion. > sea lion | A bus at a bus stop. > bus
The man is smiling. > man on a motorcycle | A dog. > dog on a bed | A lady. > woman wearing a red hat
A person. > man riding horse | A puppy. > dog sleeping | A sedan. > car parked outside | A cat. > cat that is asleep
A man. > person (left) | A man. > person 2 | A bus. > the bus to the left | A hat. > man's hat
A table. > kitchen dining table | A bag. > red sleeping bag | A painting. > oil painting | A car. > snow covered car
A pizza. > slice of pizza | Some coffee. > cup of coffee | A mug. > cup of coffee | A cow. > herd of cows
A horse. > statue of a horse | A person. > person-and-dog | A plate of fish. > fish and chips
A television. > tvmonitor | A table. > diningtable | A plant. > pottedplant | A plane. > aeroplane | A couch. > sofa
A Mercedes-Benz. > Mercedes | An ADIDAS shirt. > Adidas | A McDonald’s sign. > McDonald's | McDonalds. > McDonald's
Two gentlemen. > man | Flamingos. > bird
An aardvark. > Aardvarks | Two cacti. > cactus | A t shirt. > t-shirt | The AT&T logo. > AT&T
An orange on a plate. > orange | Oranges in a bowl. > orange | An apple and an orange. > orange
An orange sits there. > orange | An orange sitting on a table. > orange | Orange slices. > orange
An orange cat and an orange. > orange | A slice of orange. > orange | An orange, a pear. > orange | Orange > orange
The orange is ripe. > orange | A remote on a sofa. > remote
A remote control. > remote | A glass of milk. > glass | An orange cat. > cat | This is an orange. > orange
"""
NOT_NAMED = """
There is no dog > dog | a DVD player > person | a crow > penguin | I cannot see a dog. > dog | A toaster. > person
There are no dogs or cats. > cat | Two hot dogs. > dog | A dog. > hot dog | A teddy bear. > bear
A motorcycle. > man on a motorcycle | An orange cat. > orange | A baby elephant. > person | A tree. > apple
A couple of pizzas. > person | An empty bus stop. > bus | A glass door. > glass | Toilet paper. > toilet
A car with a long hood. > person | A whale. > person | A speaker on a desk. > person
A pot on a stove. > toilet | Two posters. > horse
Two hot dogs. > dog | A dog. > hot dog | A teddy bear. > bear | A baby elephant, man-made. > person | A lion. > sea lion
A catalogue of cattle. > cat | An empty bus stop. > bus
A motorcycle. > man on a motorcycle | An empty bed. > dog on a bed | A horse. > man riding a horse
A horse. > man riding horse | A hat. > woman wearing a hat | A man. > man's hat | A man. > face of a man
A laptop. > cat next to the laptop | A slice of cake. > slice of pizza | A black car. > black and white cat
An orange cat. > orange | An orange and white cat. > orange | A black and orange bus. > orange
The cat is orange. > orange | The wall is bright orange. > orange | A man in orange. > orange
An orange-colored wall. > orange | An orange striped cat. > orange | Shades of orange. > orange
Orange flowers. > orange | An orange building. > orange | Red, white, and orange. > orange
A remote village. > remote | An olive jacket. > olive | A glass door. > glass | A light blue car. > light
"""


@pytest.mark.parametrize(("text", "name"), parse_rows(NAMED))
def test_find_mentions_detects_name(text, name):
    assert find_mentions(text, parse_name(name))


@pytest.mark.parametrize(("text", "name"), parse_rows(NOT_NAMED))
def test_find_mentions_ignores_other_objects_and_negations(text, name):
    assert not find_mentions(text, parse_name(name))


def test_find_mentions_returns_character_spans():
    text = "A hot dog, two Dogs and a German shepherd’s bowl."
    assert [text[start:end] for start, end in find_mentions(text, "dog")] == ["Dogs", "German shepherd"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A dog chases a ball.", {"dog": None, "ball": None}),
        ("A man in a blue jacket is looking at the camera.", {"man": None, "jacket": "blue"}),
        ("The early evening gives a sense of scale to the space program.", {}),
        ("A, B, C, a pattern and a reflection.", {}),
        ("The counter is made of white laminate.", {"counter": None}),
        ("", {}),
    ],
)
def test_extract_objects_returns_physical_objects(text, expected):
    assert extract_objects(text) == expected


def test_find_new_objects_skips_near_synonyms_and_hedges():
    caption = "A woman in a sweater holds a guitar. It might be a violin."
    assert find_new_objects(caption, ["A woman wears a cardigan."]) == ["guitar"]


def test_find_new_objects_skips_scene_nouns():
    assert find_new_objects("A box in a zoo near a store, under a sky with clouds.", []) == ["box"]


def test_is_part_of_includes_body_parts_and_components_only():
    assert is_part_of("beard", "person") and is_part_of("wool", "sheep") and is_part_of("window", "bus")
    assert not any(is_part_of(noun, "person") for noun in ("camera", "fringe", "hat"))
    assert not is_part_of("toothbrush", "cat") and not is_part_of("carrot", "grass")
