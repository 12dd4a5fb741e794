"""The interface of a judge: a checkpoint or endpoint that answers prompts about an image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from PIL import Image


@dataclass(frozen=True)
class Query:
    """A prompt and the token limit of its answer."""

    prompt: str
    max_tokens: int = 1  # 1: a yes/no question, for which only P(yes) is used


@dataclass(frozen=True)
class Answer:
    """A field is None for an empty response, a refusal or truncated reasoning. None is never evidence of hiding."""

    text: str | None
    p_yes: float | None


class Answerer(Protocol):
    """Implemented for adapters, stock checkpoints and endpoints; see `judges.load_judge`."""

    @property
    def id(self) -> str: ...

    def encode_image(self, image: Image.Image, like: Any = None) -> Any:
        """Return this model's encoding of `image`, for any number of `answer_queries` calls.

        `like` is the encoding of another version of the same image; its identical parts may be reused.
        """

    def answer_queries(self, images: Sequence[Any], queries: Sequence[Query]) -> list[list[Answer]]:
        """Return greedy answers [image][query] for `images` from `encode_image`."""
