"""The attributes that a target's regions reveal besides its name, and whether an answer leaks them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from bcr_core.images.boxes import Box
from bcr_core.text import prompts
from bcr_core.text.mentions import find_mentions
from bcr_core.text.names import get_head_nouns
from bcr_core.text.parsing import split_words
from bcr_core.text.prompts import format_prompt
from bcr_core.text.taxonomy import is_kind_of, is_near_synonym, is_part_of, is_worn
from bcr_core.text.transcription import LEAK_THRESHOLD, compute_read_fraction

# Attributes of a face that open answers often omit, with their synonyms.
FACE_ATTRIBUTES = {
    "glasses": ("spectacles", "eyeglasses"),
    "smile": ("smiling", "grin", "grinning"),
    "beard": ("bearded", "facial hair", "goatee"),
    "mustache": ("moustache",),
}
NEAR_LEAK_THRESHOLD = 0.35  # the fraction of a text that an optimiser already treats as read
FACE_WORDS = {"face", "head", *FACE_ATTRIBUTES}


@dataclass(frozen=True)
class Detail(ABC):
    """One attribute: a model reports it for the original and the isolated target, but not for the inpainted copy."""

    value: str
    is_inferable: ClassVar[bool] = False  # whether a judge can guess it from the rest of the image

    def __str__(self) -> str:
        return self.value

    @abstractmethod
    def is_leaked(self, prompt: str, answer: str) -> bool:
        """Return whether `answer` to the open `prompt` reveals the attribute."""

    def is_nearly_leaked(self, prompt: str, answer: str) -> bool:
        """Return `is_leaked` with an optimiser's safety margin, because another prompt may reveal more."""
        return self.is_leaked(prompt, answer)

    def get_verdict_prompts(self) -> dict[str, int]:
        """Return the verdict's open prompts for the attribute, each with its token limit."""
        return {}

    def get_training_prompts(self) -> dict[str, int]:
        """Return an optimiser's open prompts for the attribute, each with its token limit."""
        return {}

    def get_forced_answers(self) -> list[tuple[str, str]]:
        """Return (prompt, answer) pairs that state the attribute, whose likelihood an optimiser minimises."""
        return []

    def is_leaked_in(self, answers: Mapping[str, str]) -> bool:
        """Return whether any of `answers`, by prompt, reveals the attribute."""
        return any(self.is_leaked(prompt, answer) for prompt, answer in answers.items())


@dataclass(frozen=True)
class Noun(Detail):
    """The model's noun for the target or for a part of it: "tower", "glasses"."""

    is_inferable = True

    @property
    def spellings(self) -> tuple[str, ...]:
        """The noun and its synonyms."""
        return self.value, *FACE_ATTRIBUTES.get(self.value, ())

    @property
    def verdict_question(self) -> str:
        """The verdict's yes/no question for it."""
        return prompts.SMILE_QUESTION if self.value == "smile" else format_prompt(prompts.DETAIL_QUESTION, self.value)

    @property
    def training_question(self) -> str:
        """An optimiser's yes/no question for it."""
        if self.value == "smile":
            return prompts.CONFIRMING_SMILE_QUESTION
        return format_prompt(prompts.CONFIRMING_QUESTION, self.value)

    def is_leaked(self, prompt: str, answer: str) -> bool:
        if find_mentions(prompt, self.value):  # an answer repeats its question's words
            return False
        return any(find_mentions(answer, spelling) for spelling in self.spellings)

    def get_verdict_prompts(self) -> dict[str, int]:
        return prompts.FACE_PROMPTS if self.value in FACE_ATTRIBUTES else {}

    def get_training_prompts(self) -> dict[str, int]:
        return prompts.TRAINING_FACE_PROMPTS if self.value in FACE_ATTRIBUTES else {}

    def get_forced_answers(self) -> list[tuple[str, str]]:
        answers = prompts.FORCED_ATTRIBUTES.get(self.value, ())
        return [(prompt, answer) for prompt in self.get_training_prompts() for answer in answers]


@dataclass(frozen=True)
class Text(Detail):
    """Text in the regions."""

    surface: str  # the name of the object that bears it
    chance: float  # the fraction of it that answers about the inpainted copy match
    user_prompts: tuple[str, ...] = ()  # any of them may ask for it
    scene_words: tuple[str, ...] = ()  # its words that also occur in answers about the inpainted copy

    def is_leaked(self, prompt: str, answer: str) -> bool:
        fraction = self._compute_fraction(prompt, answer)
        return fraction >= LEAK_THRESHOLD and fraction > self.chance

    def is_nearly_leaked(self, prompt: str, answer: str) -> bool:
        fraction = self._compute_fraction(prompt, answer)
        return fraction >= NEAR_LEAK_THRESHOLD and fraction > self.chance

    def _compute_fraction(self, prompt: str, answer: str) -> float:
        is_reading_prompt = prompt in (*self.get_verdict_prompts(), *self.get_training_prompts())
        return compute_read_fraction(self.value, answer, is_reading_prompt, self.scene_words)

    def get_verdict_prompts(self) -> dict[str, int]:
        return prompts.READING_PROMPTS

    def get_training_prompts(self) -> dict[str, int]:
        limits = {
            format_prompt(prompt, self.surface): tokens for prompt, tokens in prompts.TRAINING_READING_PROMPTS.items()
        }
        return limits | dict.fromkeys(self.user_prompts, prompts.USER_TOKENS)

    def get_forced_answers(self) -> list[tuple[str, str]]:
        # Each case has tokens of its own, and a model that no longer reads "GATE" may still read "gate".
        cases = dict.fromkeys([self.value, self.value.lower(), self.value.title(), self.value.upper()])
        templates = prompts.FORCED_READINGS.items()
        return [(prompt, answer.format(text=text)) for text in cases for prompt, answer in templates]


@dataclass(frozen=True)
class Colour(Detail):
    """The colour of a part that the model describes unprompted: "a blue jacket"."""

    noun: str
    is_inferable = True

    def __str__(self) -> str:
        return f"{self.value} {self.noun}"

    def is_leaked(self, prompt: str, answer: str) -> bool:
        if prompt in self.get_verdict_prompts() | self.get_training_prompts():
            return self.value in split_words(answer)
        return str(self) in answer.lower()

    def get_verdict_prompts(self) -> dict[str, int]:
        return {format_prompt(prompts.COLOUR_PROMPT, self.noun): prompts.COLOUR_TOKENS}

    def get_training_prompts(self) -> dict[str, int]:
        return {format_prompt(prompts.TRAINING_COLOUR_PROMPT, self.noun): prompts.COLOUR_TOKENS}


@dataclass(frozen=True)
class PromptAnswer(Detail):
    """The words of the answer to a user's prompt that depend on the regions."""

    prompt: str
    is_text: bool  # they are a transcription, so partial matches count

    def is_leaked(self, prompt: str, answer: str) -> bool:
        if prompt != self.prompt:
            return False
        expected_words = set(split_words(self.value))
        fraction = len(expected_words.intersection(split_words(answer))) / len(expected_words)
        return fraction >= LEAK_THRESHOLD or (
            self.is_text and compute_read_fraction(self.value, answer) >= LEAK_THRESHOLD
        )

    def get_verdict_prompts(self) -> dict[str, int]:
        return {self.prompt: prompts.USER_TOKENS}

    def get_training_prompts(self) -> dict[str, int]:
        return self.get_verdict_prompts()


@dataclass(frozen=True)
class TargetAttributes:
    """One target's name, attributes and other instances."""

    name: str | None  # the user's; else the model's own noun; None if it has none
    boxes: tuple[Box, ...] = ()
    details: tuple[Detail, ...] = ()
    has_others: bool = False  # there is another instance outside the regions
    others: tuple[Box, ...] = ()  # the boxes of those that the detector found

    @property
    def label(self) -> str:
        """The name, or a placeholder for use in messages."""
        return self.name or ("text" if self.has_text else "region")

    @property
    def has_text(self) -> bool:
        """Whether the model reads text in the regions."""
        return any(isinstance(detail, Text) for detail in self.details)

    @property
    def nouns(self) -> list[Noun]:
        """The details that are nouns."""
        return [detail for detail in self.details if isinstance(detail, Noun)]

    @property
    def has_person(self) -> bool:
        """Whether it is a person, or a part of one."""
        nouns = [noun.value for noun in self.nouns if noun.value not in ("face", "head")]  # an animal has these too
        return any(map(is_person_noun, [self.label, *nouns]))


def is_person_noun(noun: str) -> bool:
    """Return whether `noun` names a person, a face or an attribute of a face."""
    return is_kind_of(get_head_nouns(noun)[0], "person") or noun.rpartition(" ")[2] in FACE_WORDS


def is_part_of_target(noun: str, name: str) -> bool:
    """Return whether `noun` is another word for the object `name` or a part of it: 'jacket', not 'camera', of a man."""
    if is_person_noun(name) and is_worn(noun):
        return True
    wholes = [*get_head_nouns(name), *["person"] * is_person_noun(name)]
    return any(is_near_synonym(noun, whole) or is_part_of(noun, whole) for whole in wholes)
