"""A judge behind an OpenAI-compatible endpoint."""

import base64
import io
import logging
import math
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import urlsplit

from PIL import Image

from bcr_core.errors import InputError, LoadError
from bcr_core.models.answerer import Answer, Query
from bcr_core.models.chat_client import API_KEY_VARIABLE, ChatClient, RequestError
from bcr_core.models.responses import parse_yes_no

# Anthropic accepts 5 MB of base64 per image, and an incompressible PNG needs 4 characters per pixel.
MAX_UPLOAD_PIXELS = 1280 * 960
COOLDOWN_SECONDS = 600  # no request is sent for this long after the server fails
PROBE_SIZE = (224, 224)
PROBE_PROMPT = "Is this image grey? Answer yes or no."

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Endpoint:
    """A model name and the base URL of its server."""

    model: str
    url: str  # never contains credentials or a query string

    @staticmethod
    def from_string(raw_value: str) -> "Endpoint":
        """Return the endpoint for MODEL=URL. The error omits `raw_value`, which may contain a secret."""
        model, _, url = raw_value.strip().partition("=")
        if (
            not model
            or "://" in model
            or not re.fullmatch(r"https?://[^\s@?#/][^\s@?#]*", url)
            or not _has_valid_port(url)
        ):
            raise InputError(
                f"Expected an endpoint as MODEL=https://HOST/v1, with its key in {API_KEY_VARIABLE} and not in the URL."
            )
        return Endpoint(model, url)

    @property
    def id(self) -> str:
        return f"{self.model}={self.url}"

    @property
    def identity(self) -> str:
        """The endpoint's part of a stored row's key."""
        return f"{self.model}={self.chat_url}"

    @property
    def chat_url(self) -> str:
        return self.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"

    @cached_property
    def answerer(self) -> "EndpointAnswerer":
        """One instance for all images of a command, so that the probe and a cooldown are not repeated."""
        return EndpointAnswerer(self)


def _has_valid_port(url: str) -> bool:
    try:
        return urlsplit(url).port != 0
    except ValueError:
        return False


class EndpointAnswerer:
    """Sends one request per image and query. There are no logits, so P(yes) is 1, 0 or None."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.id = endpoint.id
        self._client = ChatClient(endpoint.chat_url, endpoint.model)
        self._is_verified = False
        self._cooldown_end = -math.inf  # on `time.monotonic`

    def verify_connection(self) -> None:
        """Raise `LoadError` unless the server accepts the key, the model and a blank image. Success is cached."""
        if self._is_verified:
            return
        try:
            self._client.request_completion(self.encode_image(Image.new("RGB", PROBE_SIZE, "grey")), PROBE_PROMPT)
        except RequestError as error:
            raise LoadError(
                f"Endpoint {self.id} failed a test request ({error}); "
                f"check the URL, {API_KEY_VARIABLE}, and that the model exists and accepts images."
            ) from None
        self._is_verified = True

    @staticmethod
    def get_upload_size(size: tuple[int, int]) -> tuple[int, int]:
        """Return the size at which an image is sent. It ignores the content, so original and result match."""
        width, height = size
        scale = min(1.0, math.sqrt(MAX_UPLOAD_PIXELS / (width * height)))
        return max(1, int(round(width * scale, 6))), max(1, int(round(height * scale, 6)))

    def encode_image(self, source_image: Image.Image, like: str | None = None) -> str:
        """Return a PNG data URL of the pixels, without metadata, at `get_upload_size`."""
        image = source_image.resize(self.get_upload_size(source_image.size), Image.Resampling.LANCZOS)
        image.info = {}
        buffer = io.BytesIO()
        image.save(buffer, "PNG")
        return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()

    def answer_queries(self, images: Sequence[str], queries: Sequence[Query]) -> list[list[Answer]]:
        """Return answers as [image][query]. A failed request gives `Answer(None, None)`, so no result is lost."""
        texts = [[self._request_text(image, query.prompt) for query in queries] for image in images]
        return [[Answer(text, parse_yes_no(text)) for text in row] for row in texts]

    def _request_text(self, image_url: str, prompt: str) -> str | None:
        if time.monotonic() < self._cooldown_end:
            return None
        try:
            return self._client.request_completion(image_url, prompt)
        except RequestError as error:
            if error.is_input_rejected:
                logger.warning("Endpoint %s rejected an image or prompt (%s); that is `no answer`.", self.id, error)
            else:
                self._cooldown_end = time.monotonic() + COOLDOWN_SECONDS
                message = "Endpoint %s failed (%s); it is `no answer` for the next %d s."
                logger.warning(message, self.id, error, COOLDOWN_SECONDS)
            return None
