"""What a noun denotes, from WordNet. Every `noun` is a lower-case singular word or compound: 'dog', 'hot dog'."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

from bcr_core.text.resources import load_wordnet

Synset = Any

# Lexicographer files, numbered as in lexnames(5WN).
TOP, ANIMAL, ARTIFACT, BODY, FOOD, NATURAL_OBJECT, PERSON, PLANT, SUBSTANCE = "3 5 6 8 13 17 18 20 27".split()
OBJECT_FILES = {ANIMAL, ARTIFACT, BODY, FOOD, NATURAL_OBJECT, PERSON, PLANT}
MIN_SENSE_FRACTION = 0.2  # of a noun's most frequent sense; a less frequent sense is ignored
MIN_SPECIFIC_DEPTH = 8  # "bird" and "seat" are at least this deep; "animal", "vehicle" and "furniture" are not

# Their most frequent sense in prose is a person, which is rare in a caption.
NON_PERSON_NOUNS = set(
    "bourbon buff camper cardinal cobbler controller organizer planter pop primate ruler skunk speaker whale".split()
)
BODY_PARTS = ("body_part.n.01", "body_covering.n.01")
# Their most frequent sense is not a part of an animal.
ANIMAL_PARTS = set("bill coat fin horn hump mane shell skin trunk tusk wing wool".split())
WORN_CATEGORIES = ("clothing", "footwear", "glasses", "goggles", "jewelry", "watch")
# Nouns of these categories name the type of a scene, not an object in it.
SCENE_CATEGORIES = ("establishment.n.04", "facility.n.01", "room.n.01", "apartment.n.01", "sky.n.01", "cloud.n.02")

# The senses in a photo, where WordNet lacks the noun or its frequencies, which come from prose, select others.
SENSE_OVERRIDES = {
    noun: synset_names.split()
    for nouns, synset_names in {
        "person, people, human, crowd, couple, individual, adult, someone, biker, snowboarder": "person.n.01",
        "batter, catcher, pitcher": "ballplayer.n.01",
        "dvd player, mp3 player, media player, music player, video player": "electronic_equipment.n.01",
        "cell phone, smartphone, iphone": "cellular_telephone.n.01",
        "tv, television": "television_receiver.n.01 monitor.n.04 computer_monitor.n.01",
        "plant": "plant.n.02",
        "potted plant, houseplant": "houseplant.n.01 pot_plant.n.01",
        "table": "table.n.02 table.n.03",
        "dining table": "dining_table.n.01",
        "bike": "bicycle.n.01 motorcycle.n.01",
        "bear": "bear.n.01 giant_panda.n.01",
        "cub": "bear_cub.n.01 lion_cub.n.01",
        "cake": "cake.n.03",
        "kite": "kite.n.03",
        "microwave": "microwave.n.02",
        "monitor": "computer_monitor.n.01",
        "fire hydrant, hydrant": "fireplug.n.01",
        "skate board": "skateboard.n.01",
        "orange, tangerine": "orange.n.01",
        "cow, calf": "cattle.n.01 calf.n.01",
        "pup": "puppy.n.01",
        "labrador": "labrador_retriever.n.01",
        "traffic light, traffic signal, stoplight, stop light": "traffic_light.n.01",
        "hoodie": "sweatshirt.n.01",
        "sheep": "sheep.n.01 lamb.n.01",
        "ram": "ram.n.05",
        "boxer": "boxer.n.01 boxer.n.04",
        "hood": "hood.n.08 hood.n.09",
        "glove": "glove.n.02 baseball_glove.n.01",
        "helmet": "helmet.n.02",
        "pants": "trouser.n.01",
        "step": "step.n.04",
        "pot": "pot.n.01 pot.n.04",
        "poster": "poster.n.01",
        "board": "board.n.03",
        "newspaper": "newspaper.n.03",
        "vespa": "motorcycle.n.01",
        "van, lorry": "van.n.05 lorry.n.02",
        "firetruck": "fire_engine.n.01",
        "tram": "streetcar.n.01",
        "umbrella, parasol": "umbrella.n.01",
        "surf board": "surfboard.n.01",
        "longboard": "skateboard.n.01 surfboard.n.01",
        "wine glass": "wineglass.n.01",
        "panini": "sandwich.n.01",
        "macbook": "laptop.n.01",
        "hairdryer": "hand_blower.n.01",
        "rabbit, hare": "rabbit.n.01 hare.n.01",
        "cat": "cat.n.01 kitten.n.01",
        "horse": "horse.n.01 foal.n.01",
        "motorcycle, motorbike, scooter, moped": "motorcycle.n.01",
        "cup, mug": "cup.n.01 mug.n.04",
        "ball, sports ball": "ball.n.01",
        "bat, baseball bat": "bat.n.05 baseball_bat.n.01",
        "racket, racquet, tennis racket": "racket.n.04",
        "hot dog, hotdog": "hotdog.n.02",
        "mouse": "mouse.n.01 mouse.n.04",
        "toilet, lavatory": "toilet.n.02",
        "sink, basin": "sink.n.01 washbasin.n.01",
        "oven, stove": "oven.n.01 stove.n.01",
        "boat": "vessel.n.02",
        "train": "train.n.01 locomotive.n.01 streetcar.n.01",
        "suitcase, luggage": "baggage.n.01",
        "tie": "necktie.n.01",
        "sign": "signboard.n.01",
        "book": "book.n.02",
        "teddy bear, stuffed animal, stuffed bear": "teddy.n.01",
        "glasses, sunglasses": "spectacles.n.01 sunglasses.n.01",
        "license plate, licence plate, number plate": "license_plate.n.01",
        "rocket": "rocket.n.01 spacecraft.n.01",
    }.items()
    for noun in nouns.split(", ")
}


@lru_cache(maxsize=65536)
def count_senses(word: str, pos: str = "n") -> dict[Synset, int]:
    """Return the frequency of each sense of the uninflected `word`, without proper names. `pos` is n, v, a or r."""
    keys = (re.sub("[ -]", separator, word) for separator in ("_", "-"))
    lemmas: list[Any] = next(filter(None, (load_wordnet().lemmas(key, pos) for key in keys)), [])
    return {lemma.synset(): lemma.count() for lemma in lemmas if not lemma.synset().instance_hypernyms()}


def is_noun(word: str) -> bool:
    """Return whether `word` is an uninflected common noun."""
    return word in SENSE_OVERRIDES or bool(count_senses(word))


def is_adjective(word: str) -> bool:
    """Return whether `word` can be an adjective."""
    return bool(count_senses(word, "a"))


@lru_cache(maxsize=65536)
def is_usually_noun(word: str) -> bool:
    """Return whether `word` is a noun at least as often as it is any other part of speech."""
    noun_count, *other_counts = (sum(count_senses(word, pos).values()) for pos in "nvar")
    return word in SENSE_OVERRIDES or (is_noun(word) and noun_count >= max(other_counts))


@lru_cache(maxsize=8192)
def is_color(word: str) -> bool:
    """Return whether `word` is an adjective for a colour."""
    hypernyms = (synset for sense in count_senses(word) for path in sense.hypernym_paths() for synset in path)
    return is_adjective(word) and any(synset.name() == "color.n.01" for synset in hypernyms)


def is_material(word: str) -> bool:
    """Return whether the first sense of `word` is a substance: 'glass', 'wood'."""
    return any(sense.lexname() == SUBSTANCE for sense in list(count_senses(word))[:1])


@lru_cache(maxsize=65536)
def get_object_senses(noun: str) -> frozenset[Synset]:
    """Return the frequent senses of `noun` that are physical objects; empty for an abstract or unknown noun."""
    if noun in SENSE_OVERRIDES:
        return frozenset(map(load_wordnet().synset, SENSE_OVERRIDES[noun]))
    counts = count_senses(noun)
    if noun in NON_PERSON_NOUNS:
        counts = {sense: count for sense, count in counts.items() if sense.lexname() != PERSON}
    threshold = MIN_SENSE_FRACTION * (max(counts.values(), default=0) + 1)
    senses = [sense for sense, count in counts.items() if count + 1 > threshold and _is_object(sense)]
    # Without frequencies, only the first sense of each file counts: a bus is not an old car. Compounds are specific.
    first_senses = {sense.lexname(): sense for sense in reversed(counts)}
    untagged = [sense for sense in senses if " " in noun or sense == first_senses[sense.lexname()]]
    senses = [sense for sense in senses if counts[sense]] or untagged
    non_persons = [sense for sense in senses if sense.lexname() != PERSON]
    # Many nouns have a figurative or occupational sense for a person: "tiger", "toaster", "dalmatian".
    first_sense = next(iter(counts), None)
    is_person_first = first_sense is not None and first_sense.lexname() == PERSON
    if is_person_first and all(counts[first_sense] > counts[sense] + 1 for sense in non_persons):
        return frozenset(sense for sense in senses if sense.lexname() == PERSON)
    return frozenset(non_persons)


def _is_object(sense: Synset) -> bool:
    return sense.lexname() in OBJECT_FILES or sense.name() in ("person.n.01", "animal.n.01", "food.n.01")


def is_physical_object(noun: str) -> bool:
    """Return whether `noun` commonly denotes a physical object: 'dog' and 'table' do, 'evening' does not."""
    return bool(get_object_senses(noun))


@lru_cache(maxsize=65536)
def get_hypernyms(noun: str) -> frozenset[Synset]:
    """Return the object senses of `noun` and all their ancestors."""
    return frozenset(synset for sense in get_object_senses(noun) for path in sense.hypernym_paths() for synset in path)


def is_kind_of(noun: str, category: str) -> bool:
    """Return whether `noun` is `category`, a synonym or a hyponym of it: 'dalmatian' of 'dog'."""
    return noun == category or not get_hypernyms(noun).isdisjoint(get_object_senses(category))


def is_name_for(noun: str, target: str) -> bool:
    """Return whether `noun` identifies a `target`: 'dalmatian' a 'dog', and 'bird', but not 'crow', a 'penguin'.

    Any noun for a person identifies any person, because models confuse age, sex and occupation.
    """
    if is_kind_of(noun, target) or (is_kind_of(target, "person") and is_kind_of(noun, "person")):
        return True
    shared = get_object_senses(noun) & get_hypernyms(target)
    return any(sense.lexname() in (ANIMAL, ARTIFACT) and sense.min_depth() >= MIN_SPECIFIC_DEPTH for sense in shared)


def is_near_synonym(first: str, second: str) -> bool:
    """Return whether two nouns can describe one object, as one is a kind of the other: 'cardigan', 'sweater'."""
    return is_name_for(first, second) or is_kind_of(second, first)


def is_scene(noun: str) -> bool:
    """Return whether every object sense of `noun` is a setting: 'zoo', 'kitchen' and 'sky', but not 'box'."""
    senses = get_object_senses(noun)
    return bool(senses) and all(_has_ancestor(sense, SCENE_CATEGORIES) for sense in senses)


def _has_ancestor(sense: Synset, synset_names: Collection[str]) -> bool:
    return any(synset.name() in synset_names for path in sense.hypernym_paths() for synset in path)


def is_worn(noun: str) -> bool:
    """Return whether `noun` is something that a person wears: 'jacket', 'helmet', 'watch'."""
    return any(is_kind_of(noun, category) for category in WORN_CATEGORIES)


def is_part_of(noun: str, whole: str) -> bool:
    """Return whether `noun` is a component or a body part of a `whole`: 'wheel' of 'car', 'beard' of 'man'."""
    is_animal = is_kind_of(whole, "animal")
    if is_animal and noun in ANIMAL_PARTS:
        return True
    senses = get_object_senses(noun)
    if (is_animal or is_kind_of(whole, "person")) and senses and all(_has_ancestor(s, BODY_PARTS) for s in senses):
        return True
    parts = (part for synset in get_hypernyms(whole) for part in synset.part_meronyms() if synset.lexname() != TOP)
    # A vehicle's window or a toilet's seat is a rare sense of its noun, so an artifact's parts match by spelling.
    return any(
        part in senses or (part.lexname() == ARTIFACT and noun.replace(" ", "_") in part.lemma_names())
        for part in parts
    )


def filter_names_for(target: str, words: Iterable[str]) -> set[str]:
    """Return the `words`, singular or plural, that identify a `target` and are rarely another part of speech."""
    root = "person" if is_kind_of(target, "person") else target
    synsets = set(get_hypernyms(root))
    for sense in get_object_senses(root):
        synsets.update(sense.closure(lambda synset: synset.hyponyms()))
    nouns = {name.lower() for synset in synsets for name in synset.lemma_names()}.union(SENSE_OVERRIDES)
    return {
        word
        for word in words
        for noun in nouns.intersection([word, *load_wordnet()._morphy(word, "n")])
        if is_name_for(noun, target) and is_usually_noun(noun)
    }
