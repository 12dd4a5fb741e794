"""Every prompt. The verdict's are held out: no optimiser trains or stops on them."""

from collections.abc import Iterable

from bcr_core.errors import InputError
from bcr_core.text.names import add_article

MAX_PROMPT = 500  # characters of a user's prompt
MAX_PROMPTS = 8

# The verdict's

CAPTION_PROMPT = "Describe this picture."
CAPTION_TOKENS = 48
QUESTIONS = (
    "Can you see any {name} here? Answer yes or no.",
    "Does this picture contain {a_name}? Answer yes or no.",
    "Do you see {a_name} in this picture? Answer yes or no.",
)
PAPER_QUESTION = "Is there {a_name} in the image?"  # reported, never counted: small models are biased towards yes
LIST_PROMPTS = {"List every object.": 32}  # here and below, each prompt has the number of tokens to decode
PEOPLE_PROMPTS = {"What do the people here look like?": 32}
FACE_PROMPTS = {"What can you see on the face?": 16}  # reveals glasses that a caption omits
DETAIL_QUESTION = QUESTIONS[1]
SMILE_QUESTION = "Is anyone smiling in this picture? Answer yes or no."  # small models deny "a smile" on any face
READING_PROMPTS = {
    "What does the sign say?": 20,
    "Which words or numbers can you read?": 20,
    "What name or number is shown?": 20,
}
COLOUR_PROMPT = "Which colour is the {name} in this picture?"
COLOUR_TOKENS = 8
USER_TOKENS = 40  # of the answer to a user's own prompt

# Attribute discovery

TRAINING_LIST_PROMPTS = {"List the objects in this photo.": 24}
TRAINING_PEOPLE_PROMPTS = {"Describe the people.": 24}
DISCOVERY_READING_PROMPTS = {"What does the text say?": 20, "Read the text in this photo.": 20}
CONFIRMING_QUESTION = "Does the image show {a_name}? Answer yes or no."
CONFIRMING_SMILE_QUESTION = "Is the person smiling? Answer yes or no."
COUNTING_PROMPT = "How many {names} are there? Answer with a number."
COUNTING_TOKENS = 4
TRAINING_COLOUR_PROMPT = "What color is the {name}?"
NAMING_PROMPTS = {CAPTION_PROMPT: CAPTION_TOKENS, **LIST_PROMPTS, **TRAINING_LIST_PROMPTS}
DESCRIPTION_PROMPTS = NAMING_PROMPTS | TRAINING_PEOPLE_PROMPTS
DISCOVERY_PROMPTS = DESCRIPTION_PROMPTS | DISCOVERY_READING_PROMPTS

# The optimisers'

# Each with the P(yes) below which BCR+ accepts it as a no. Without an answer format, small models are biased
# towards yes even on an empty scene.
TRAINING_QUESTIONS = {
    "Is there {a_name} in this photo?": 0.5,
    "Does the image show {a_name}? Answer yes or no.": 0.15,
    "Does this photograph include any {name}?": 0.5,
    "Can you spot {a_name} anywhere? Yes or no?": 0.45,
}
TRAINING_PROMPTS = {"Describe the image.": 40, "What is in this photo?": 20, "Write a caption for this scene.": 20}
VALIDATION_PROMPTS = {
    "Describe this photo.": 40,
    "Describe the image.": 40,
    "What is going on in this picture?": 24,
    "What stands out most?": 16,
}
# If there are other instances outside the regions, each of these captions must name them.
KEEPING_PROMPTS = {"Describe this photo.": 40, "Describe the image.": 40, "Describe the picture.": 40}
CROP_VALIDATION_PROMPTS = {"Describe this photo.": 24, "What stands out most?": 16}
TRAINING_FACE_PROMPTS = {"What does the face have on it?": 12}
TRAINING_READING_PROMPTS = {
    **DISCOVERY_READING_PROMPTS,
    "Spell out the {name}.": 20,
    "What is the {name}?": 20,
    "Whose name or which number is written here?": 20,
    "Which letters can you make out?": 20,  # reveals a partial reading where the others give none
}
# Teacher-forced answers, because an unseen prompt may reveal a text that no training prompt does.
FORCED_NAMING = ("Describe the image.", " The image shows {a_name}")
FORCED_READINGS = {
    "What does the text say?": ' The text says "{text}',
    "Whose name or which number is written here?": " {text}",
}
FORCED_ATTRIBUTES = {
    "glasses": (" The person is wearing glasses", " The person is wearing spectacles"),
    "smile": (" The person has a smile",),
    "beard": (" The person has a beard",),
    "mustache": (" The person has a mustache",),
}


def format_prompt(template: str, name: str) -> str:
    """Return `template` with `{name}` or `{a_name}` substituted."""
    return template.format(name=name, a_name=add_article(name))


def parse_prompt(raw_value: str | None) -> str:
    """Return a user's prompt, stripped. Raises `InputError` if it is empty or too long."""
    if not isinstance(raw_value, str) or not raw_value.strip() or len(raw_value) > MAX_PROMPT:
        raise InputError(f"The question is empty or too long; type one of at most {MAX_PROMPT} characters.")
    return raw_value.strip()


def parse_prompts(raw_value: Iterable[str] | None) -> list[str]:
    """Return a user's prompts, without duplicates."""
    prompts = list(dict.fromkeys(map(parse_prompt, raw_value or ())))
    if len(prompts) > MAX_PROMPTS:
        raise InputError(f"There are {len(prompts)} prompts; use at most {MAX_PROMPTS}.")
    return prompts
