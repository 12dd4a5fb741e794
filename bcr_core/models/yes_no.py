"""P(yes) from a language model's logits, over every spelling of yes and of no."""

import re
from typing import Any

import torch
from torch import Tensor

from bcr_core.errors import LoadError

MAX_MARKUP_TOKENS = 24  # the limit on markup tokens between a model's reasoning and its first word


def get_yes_no_ids(tokenizer: Any, model_id: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the token ids of the case and whitespace variants of "yes", and those of "no"."""
    yes = _find_spelling_ids(tokenizer, "yes")
    no = _find_spelling_ids(tokenizer, "no")
    if not yes or not no:
        raise LoadError(f"{model_id} has no single token for yes or for no; use another model.")
    with torch.inference_mode(False):  # the tensors are cached and later used in autograd
        return torch.tensor(yes, device=device), torch.tensor(no, device=device)


def compute_yes_margin(logits: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    """Return the log-odds [...] of yes against no for `logits` [..., vocabulary]. Its sigmoid is P(yes)."""
    return logits.index_select(-1, yes).logsumexp(-1) - logits.index_select(-1, no).logsumexp(-1)


def is_markup(text: str) -> bool:
    """Return whether `text` contains only whitespace and tags, of which the last may be incomplete."""
    return re.fullmatch(r"(\s|<[^>]*(>|$))*", text) is not None


def _find_spelling_ids(tokenizer: Any, word: str) -> list[int]:
    texts = [space + case for space in ("", " ") for case in (word, word.title(), word.upper())]
    tokens = {token for text in texts for token in tokenizer.encode(text, add_special_tokens=False)}
    return sorted(token for token in tokens if tokenizer.decode([token]).strip().lower() == word)
