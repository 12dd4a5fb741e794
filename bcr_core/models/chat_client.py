"""An HTTP client for OpenAI-compatible chat completions. The API key is read per request and never stored or shown."""

import os
import re
import time
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any

from bcr_core.errors import InputError
from bcr_core.models.responses import extract_final_text

if TYPE_CHECKING:
    import httpx

API_KEY_VARIABLE = "BCR_API_KEY"  # not a vendor's variable, so that a key is never sent to another vendor by default
MAX_ATTEMPTS = 4
DEADLINE_SECONDS = 120.0  # for one completion, including all attempts and delays
MIN_SECRET_LENGTH = 6  # a shorter key is a local server's placeholder, such as "x", and may occur inside a word
RETRYABLE_CLIENT_STATUSES = (408, 429)
INPUT_REJECTED_STATUSES = (400, 413, 422)
# Prefixes: Gemini sends "content_filter: PROHIBITED_CONTENT", and proxies pass on its native reasons.
INCOMPLETE_FINISH_REASONS = (
    "content_filter",
    "length",
    "max_tokens",
    "refusal",
    "error",
    "safety",
    "recitation",
    "blocklist",
    "prohibited_content",
    "spii",
    "image_",
)


class RequestError(Exception):
    """A failed request. The message omits the response body, in which some servers echo the API key."""

    def __init__(self, cause: str, status: int | None = None, retry_after: str = "") -> None:
        super().__init__(cause)
        self.retry_after = retry_after
        self.is_retryable = status is None or status >= 500 or status in RETRYABLE_CLIENT_STATUSES
        self.is_input_rejected = status in INPUT_REJECTED_STATUSES  # another image or prompt may succeed


class ChatClient:
    """Requests completions from one model."""

    def __init__(self, url: str, model: str) -> None:
        self.url = url
        self.model = model
        self._sampling_parameters: dict[str, Any] = {"temperature": 0}

    def request_completion(self, image_url: str, prompt: str) -> str | None:
        """Return the response text, or None for a refusal. Raise `RequestError` within `DEADLINE_SECONDS`."""
        content = [{"type": "image_url", "image_url": {"url": image_url}}, {"type": "text", "text": prompt}]
        # No token limit: a reasoning model would reach it before it answers.
        body = {"model": self.model, "messages": [{"role": "user", "content": content}]}
        deadline = time.monotonic() + DEADLINE_SECONDS
        for attempt in range(1, MAX_ATTEMPTS):
            try:
                return self._attempt_completion(body, deadline)
            except RequestError as error:
                delay = get_retry_delay(error.retry_after, attempt)
                if not error.is_retryable or time.monotonic() + delay >= deadline:
                    raise
                time.sleep(delay)
        return self._attempt_completion(body, deadline)

    def _attempt_completion(self, body: dict[str, Any], deadline: float) -> str | None:
        response = _post_json(self.url, body | self._sampling_parameters, deadline)
        if response.status_code == 400 and self._sampling_parameters and "temperature" in response.text.lower():
            self._sampling_parameters = {}  # reasoning models reject the parameter
            response = _post_json(self.url, body, deadline)
        if not response.is_success:
            status = response.status_code
            raise RequestError(f"status {status}", status, response.headers.get("Retry-After", ""))
        try:
            return _parse_choice(response.json()["choices"][0])
        except (ValueError, LookupError, TypeError, AttributeError):
            raise RequestError("the response is not a chat completion") from None


def get_retry_delay(retry_after: str, attempt: int) -> float:
    """Return the seconds in a Retry-After header (a number or a date), or else 2 ** (`attempt` - 1)."""
    if re.fullmatch(r"\d+(\.\d+)?", retry_after.strip()):
        return float(retry_after)
    try:
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    except ValueError:
        return 2.0 ** (attempt - 1)


def _post_json(url: str, body: dict[str, Any], deadline: float) -> "httpx.Response":
    """POST `body`, and cancel at `deadline`. httpx's timeouts apply per read, so a slow response never reaches them."""
    import httpx
    from anyio import fail_after
    from anyio.from_thread import start_blocking_portal

    headers = _get_authorization_headers()

    async def send_request() -> httpx.Response:
        with fail_after(deadline - time.monotonic()):
            async with httpx.AsyncClient(headers=headers, timeout=None) as client:
                return await client.post(url, json=body)

    try:
        with start_blocking_portal() as portal:  # a separate thread: the caller may have a running event loop
            return portal.call(send_request)
    except TimeoutError:
        raise RequestError(f"no complete response within {DEADLINE_SECONDS:g} s") from None
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
        raise RequestError(type(error).__name__) from None


def _get_api_key() -> str:
    return os.environ.get(API_KEY_VARIABLE, "").strip()


def _get_authorization_headers() -> dict[str, str]:
    api_key = _get_api_key()
    if not re.fullmatch(r"[!-~]*", api_key):
        raise InputError(f"{API_KEY_VARIABLE} contains whitespace or a non-ASCII character; set it to the key alone.")
    return {"Authorization": f"Bearer {api_key}"} if api_key else {}


def _parse_choice(choice: dict[str, Any]) -> str | None:
    """Return the text of one choice of a chat completion; None if it was filtered, refused or truncated."""
    if (choice.get("finish_reason") or "").lower().startswith(INCOMPLETE_FINISH_REASONS):
        return None
    message = choice["message"]
    if message.get("refusal"):
        return None
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part.get("type") == "text")
    if len(api_key := _get_api_key()) >= MIN_SECRET_LENGTH:
        content = content.replace(api_key, f"[{API_KEY_VARIABLE}]")
    return extract_final_text(content)
