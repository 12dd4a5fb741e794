"""COCO's object categories, which are all that a closed-vocabulary detector can find."""

from functools import lru_cache

from bcr_core.text import taxonomy
from bcr_core.text.inflection import singularize
from bcr_core.text.names import get_head_nouns

COCO_CATEGORIES = tuple(
    category.strip()
    for category in """person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant,
    stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, backpack,
    umbrella, handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove,
    skateboard, surfboard, tennis racket, bottle, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich,
    orange, broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed, dining table, toilet, tv,
    laptop, mouse, remote, keyboard, cell phone, microwave, oven, toaster, sink, refrigerator, book, clock, vase,
    scissors, teddy bear, hair drier, toothbrush""".split(",")
)
# Common names of a category that WordNet does not list as its synonyms or hyponyms.
CATEGORY_ALIASES = {
    "table": "dining table",
    "plant": "potted plant",
    "phone": "cell phone",
    "computer": "laptop",
    "bike": "bicycle",
    "aircraft": "airplane",
}


@lru_cache(maxsize=4096)
def find_coco_category(name: str) -> str | None:
    """Return the most specific category that `name` is a kind of: 'red fire engine' -> 'truck'; None for 'tree'."""
    head = get_head_nouns(name)[0]
    if head in CATEGORY_ALIASES:
        return CATEGORY_ALIASES[head]
    if head == "sign":  # WordNet has no "stop sign"
        return "stop sign" if "stop sign" in name.lower() else None
    matches = [category for category in COCO_CATEGORIES if taxonomy.is_kind_of(head, singularize(category))]
    return max(matches, key=lambda match: (match == head, len(taxonomy.get_hypernyms(match))), default=None)


def is_narrower_than_category(name: str) -> bool:
    """Return whether `name` denotes only part of its category: 'woman' and 'black sheep' do, 'sofa' does not."""
    category = find_coco_category(name)
    return category is not None and not taxonomy.is_kind_of(singularize(category), singularize(name.lower()))
