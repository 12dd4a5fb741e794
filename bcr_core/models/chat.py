"""Formatting of user prompts for a checkpoint's chat template."""

from typing import Any

from PIL import Image


def strip_control_tokens(text: str, tokenizer: Any) -> str:
    """Return `text` with each control token, such as the image token, replaced by a space."""
    for token in tokenizer.get_added_vocab():
        if token.startswith(("<", "[")):
            text = text.replace(token, " ")
    return text


def build_conversation(prompt: str, source_image: Image.Image | None = None) -> list[dict[str, Any]]:
    """Return one user turn: the image, then `prompt`. Without `source_image`, the image is only a placeholder."""
    image = {"type": "image"} if source_image is None else {"type": "image", "image": source_image}
    return [{"role": "user", "content": [image, {"type": "text", "text": prompt}]}]


def get_end_tokens(generation_config: Any, tokenizer: Any) -> list[int]:
    """Return the end token ids of both the config and the tokenizer. They can differ: InstructBLIP has 1 and 2."""
    configured = generation_config.eos_token_id
    token_ids = {*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id}
    return sorted(token_ids - {None})
