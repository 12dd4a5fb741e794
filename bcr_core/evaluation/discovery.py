"""Finds the attributes that each target's regions reveal to a model.

The model answers open prompts about the original, an inpainted copy, and each target isolated on grey. An attribute
occurs in answers about the original or the isolated target, is missing from those about the inpainted copy, and is
confirmed on the isolated target. A noun must also be denied on a copy with a mirrored fill, because one fill alone
can make a small model overlook the background.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from PIL import Image, ImageOps

from bcr_core.evaluation import text_discovery
from bcr_core.evaluation.attributes import (
    FACE_ATTRIBUTES,
    Colour,
    Detail,
    Noun,
    PromptAnswer,
    TargetAttributes,
    is_part_of_target,
    is_person_noun,
)
from bcr_core.evaluation.evidence import YES_THRESHOLD
from bcr_core.evaluation.response_cache import ResponseCache, query_model
from bcr_core.events import EventGenerator, Status
from bcr_core.images.boxes import get_enclosing_box
from bcr_core.images.regions import Target, rasterise_regions
from bcr_core.models.answerer import Answerer
from bcr_core.text import prompts, transcription
from bcr_core.text.categories import find_coco_category
from bcr_core.text.mentions import find_mentions
from bcr_core.text.parsing import extract_content_words, extract_objects, split_words
from bcr_core.text.prompts import DESCRIPTION_PROMPTS, NAMING_PROMPTS, format_prompt
from bcr_core.text.transcription import LEAK_THRESHOLD, compute_read_fraction

MAX_CANDIDATES = 8  # nouns of one target that the model is asked to confirm
MAX_NOUNS = 4  # attributes of one target
MAX_COLOURS = 2
NO_THRESHOLD = 0.35  # the inpainted copy's P(yes) below which a noun comes from the regions
ISOLATED_SCALE = 1.15  # the grey square's side, relative to the target's longer side
ISOLATED_MAX_SIDE = 1024


def discover_attributes(
    answerer: Answerer,
    image: Image.Image,
    targets: Sequence[Target],
    original: ResponseCache,
    inpainted: ResponseCache,
    mirrored: ResponseCache,
    user_prompts: Sequence[str] = (),
) -> EventGenerator[list[TargetAttributes]]:
    """Return each target's attributes. The answers are added to the three response caches."""
    yield Status("Reading the marked parts alone")
    finders = []
    for target in targets:
        isolated_image = isolate_target(image, target)
        isolated = ResponseCache(answerer.encode_image(isolated_image))
        finders.append(AttributeFinder(target, original, inpainted, mirrored, isolated, isolated_image))
    yield Status("Finding out what the marked parts give away")
    open_prompts = dict.fromkeys(user_prompts, prompts.USER_TOKENS) | prompts.DISCOVERY_PROMPTS
    query_model(answerer, [original, inpainted, *(finder.isolated for finder in finders)], open_prompts)
    for finder in finders:
        yield Status("Confirming what the marked parts give away")
        query_model(answerer, [original, inpainted, finder.isolated], *finder.get_confirmation_queries())
        query_model(answerer, [mirrored], questions=[noun.training_question for noun in finder.confirmed_nouns])
    answers = [answer for prompt in user_prompts if (answer := _build_prompt_answer(prompt, original, inpainted))]
    return [
        finder.build_attributes(
            user_prompts, [answer for answer in answers if _find_source_target(answer, finders) is finder]
        )
        for finder in finders
    ]


def isolate_target(image: Image.Image, target: Target) -> Image.Image:
    """Return the target's regions alone, centred on a grey square."""
    box = get_enclosing_box(target.boxes)
    mask = rasterise_regions(target.regions, image.size)[box.y0 : box.y1, box.x0 : box.x1]
    crop = image.crop(box)
    crop = Image.composite(crop, Image.new("RGB", crop.size, "grey"), Image.fromarray(mask))
    crop.thumbnail((ISOLATED_MAX_SIDE, ISOLATED_MAX_SIDE))
    side = max(32, round(max(crop.size) * ISOLATED_SCALE))
    left = (side - crop.width) // 2
    top = (side - crop.height) // 2
    return ImageOps.expand(crop, (left, top, side - crop.width - left, side - crop.height - top), "grey")


@dataclass
class AttributeFinder:
    """Compares a model's answers with one target, without it, and about it alone."""

    target: Target
    original: ResponseCache
    inpainted: ResponseCache
    mirrored: ResponseCache
    isolated: ResponseCache
    isolated_image: Image.Image

    @cached_property
    def transcriptions(self) -> list[str]:
        """The texts in the regions."""
        return text_discovery.find_transcriptions(self.isolated_image, self.isolated, self.original, self.inpainted)

    @cached_property
    def needs_alias(self) -> bool:
        """Whether the model has another noun for the target than its name: "sign" for a badge, "man" for "James"."""
        name = self.target.name
        if name is None:
            return True
        answers = _get_answers(NAMING_PROMPTS, self.isolated, self.original)
        return not find_coco_category(name) and not any(find_mentions(answer, name) for answer in answers)

    @cached_property
    def candidate_nouns(self) -> list[Noun]:
        """The nouns that the inpainted copy lacks, most frequent first, and for a person `FACE_ATTRIBUTES`."""
        name = self.target.name
        isolated_nouns = [
            noun for text in _get_answers(NAMING_PROMPTS, self.isolated) for noun in extract_objects(text)
        ]
        is_person = any(map(is_person_noun, [name] if name else isolated_nouns))
        open_prompts = DESCRIPTION_PROMPTS if is_person else NAMING_PROMPTS  # a prompt about people invents some
        answers = _get_answers(open_prompts, self.isolated, self.original)
        counts = Counter(noun for answer in answers for noun in extract_objects(answer))
        nouns = [
            Noun(noun)
            for noun, _ in counts.most_common()
            if not any(find_mentions(text, noun) for text in [name or "", *self.transcriptions])
            and (name is None or self.needs_alias or is_part_of_target(noun, name))
        ]
        nouns = [noun for noun in nouns if not _is_described(noun, self.inpainted) and not self._is_misreading(noun)]
        face_attributes = [Noun(word) for word in FACE_ATTRIBUTES if is_person and word != name]
        return list(dict.fromkeys([*nouns[:MAX_CANDIDATES], *face_attributes]))

    @cached_property
    def candidate_colours(self) -> list[Colour]:
        """The parts that have the same colour in descriptions of the original and of the isolated target."""
        original_pairs, isolated_pairs = (
            {pair for text in _get_answers(DESCRIPTION_PROMPTS, responses) for pair in extract_objects(text).items()}
            for responses in (self.original, self.isolated)
        )
        name = self.target.name
        colours = [
            Colour(colour, noun)
            for noun, colour in original_pairs & isolated_pairs
            if colour and not (name and find_mentions(noun, name))
            if name is None or self.needs_alias or is_part_of_target(noun, name)
        ]
        return sorted(colours, key=lambda colour: (colour.noun, colour.value))[:MAX_COLOURS]

    def get_confirmation_queries(self) -> tuple[dict[str, int], list[str]]:
        """Return the open prompts and the yes/no questions that confirm the candidates."""
        open_prompts: dict[str, int] = {}
        for colour in self.candidate_colours:
            open_prompts |= colour.get_training_prompts()
        questions = [noun.training_question for noun in self.candidate_nouns]
        if self.target.name:
            questions.append(format_prompt(prompts.CONFIRMING_QUESTION, self.target.name))
        return open_prompts, questions

    @cached_property
    def confirmed_nouns(self) -> list[Noun]:
        """The candidates that the answers to `get_confirmation_queries` confirm."""
        return list(filter(self._is_confirmed, self.candidate_nouns))

    def build_attributes(self, user_prompts: Sequence[str], prompt_answers: Sequence[Detail]) -> TargetAttributes:
        """Return the attributes. `mirrored` must have been asked about `confirmed_nouns`."""
        nouns = [noun for noun in self.confirmed_nouns if noun.value in FACE_ATTRIBUTES]
        objects = [
            noun
            for noun in self.confirmed_nouns
            if noun not in nouns and (self.mirrored.get_p_yes(noun.training_question) or 0.0) < YES_THRESHOLD
        ]
        alias = objects[0].value if objects and self.needs_alias else None
        name = self.target.name or alias

        def is_own_noun(noun: str) -> bool:
            """A region without a name means everything in it; a named one, the object and its parts."""
            return not self.target.name or any(is_part_of_target(noun, whole) for whole in (name, alias) if whole)

        for noun in objects:
            is_duplicate = any(find_mentions(noun.value, str(other)) for other in (name, *nouns) if other)
            if is_own_noun(noun.value) and not is_duplicate:
                nouns.append(noun)
        texts = [
            text_discovery.build_text_attribute(text, name or "writing", self.inpainted, tuple(user_prompts))
            for text in self.transcriptions
        ]
        colours = [
            colour for colour in self.candidate_colours if is_own_noun(colour.noun) and self._is_from_regions(colour)
        ]
        return TargetAttributes(name, tuple(self.target.boxes), (*nouns[:MAX_NOUNS], *texts, *colours, *prompt_answers))

    def _is_confirmed(self, noun: Noun) -> bool:
        original_p, inpainted_p, isolated_p = (
            responses.get_p_yes(noun.training_question) or 0.0
            for responses in (self.original, self.inpainted, self.isolated)
        )
        if isolated_p < YES_THRESHOLD:
            return False
        is_described = _is_described(noun, self.original)
        if noun.value in FACE_ATTRIBUTES:  # no `NO_THRESHOLD`: models guess these of any image
            is_guessed = _is_described(noun, self.inpainted) or (inpainted_p >= original_p and not is_described)
            return (original_p >= YES_THRESHOLD or is_described) and not is_guessed
        is_in_original = original_p >= YES_THRESHOLD or (is_described and original_p > 2 * inpainted_p)
        return is_in_original and inpainted_p < NO_THRESHOLD

    def _is_misreading(self, noun: Noun) -> bool:
        """Return whether `noun` is a misspelt word of the regions' text."""
        is_long = len(noun.value) >= transcription.MIN_DISTINCTIVE_LENGTH
        return is_long and any(text_discovery.is_contained_in(noun.value, text) for text in self.transcriptions)

    def _is_from_regions(self, colour: Colour) -> bool:
        is_in_original, is_in_inpainted = (
            colour.is_leaked_in(responses.get_texts(colour.get_training_prompts()))
            for responses in (self.original, self.inpainted)
        )
        return is_in_original and not is_in_inpainted


def _get_answers(open_prompts: Mapping[str, int], *caches: ResponseCache) -> list[str]:
    return [answer for responses in caches for answer in responses.get_texts(open_prompts).values()]


def _is_described(noun: Noun, responses: ResponseCache) -> bool:
    return any(noun.is_leaked("", answer) for answer in _get_answers(DESCRIPTION_PROMPTS, responses))


def _build_prompt_answer(prompt: str, original: ResponseCache, inpainted: ResponseCache) -> PromptAnswer | None:
    """Return the words of the original's answer that the inpainted copy's lacks; None if there are none."""
    answer, inpainted_answer = original.get_text(prompt), inpainted.get_text(prompt)
    known_words = (set(split_words(prompt)) - {"yes", "no"}).union(split_words(inpainted_answer))
    value = " ".join(word for word in extract_content_words(answer) if word not in known_words)
    if not value:
        return None
    is_text = bool(transcription.QUOTED.search(answer) or transcription.UPPER_CASE.search(answer))
    return PromptAnswer(value, prompt, is_text and compute_read_fraction(value, inpainted_answer) < LEAK_THRESHOLD)


def _find_source_target(answer: PromptAnswer, finders: Sequence[AttributeFinder]) -> AttributeFinder:
    """Return the finder whose isolated target gives the same answer, or else the first."""
    matches = (finder for finder in finders if answer.is_leaked(answer.prompt, finder.isolated.get_text(answer.prompt)))
    return next(matches, finders[0])
