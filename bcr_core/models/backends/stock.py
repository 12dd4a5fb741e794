"""A judge with no adapter: any image-text-to-text checkpoint, through its stock processor and `generate`."""

import copy
from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from bcr_core.models import responses
from bcr_core.models.answerer import Answer, Query
from bcr_core.models.chat import build_conversation, get_end_tokens, strip_control_tokens
from bcr_core.models.yes_no import MAX_MARKUP_TOKENS, compute_yes_margin, get_yes_no_ids, is_markup

Inputs = Mapping[str, Any]  # the processor's output for one image and one prompt
# The per-token inputs of a strictly causal model. Any other, such as PaliGemma's token_type_ids, may let the image
# attend to the prompt, which rules out a shared prefix cache.
CAUSAL_INPUTS = {"input_ids", "attention_mask", "mm_token_type_ids"}


class StockAnswerer:
    """Greedy decoding, one prompt at a time. Prompts about one image share the KV cache of their common prefix."""

    def __init__(self, model_id: str, hf_model: Any, processor: Any) -> None:
        self.id = model_id
        self.hf_model = hf_model
        self.processor = processor
        self.tokenizer = processor.tokenizer
        self.yes_no_ids = get_yes_no_ids(self.tokenizer, model_id, hf_model.device)
        # The BLIP models decode with their language model's config.
        language_model = getattr(hf_model, "language_model", hf_model)
        config = getattr(language_model, "generation_config", None) or hf_model.generation_config
        self.end_tokens = get_end_tokens(config, self.tokenizer)

    def encode_image(self, image: Image.Image, like: Image.Image | None = None) -> Image.Image:
        """Return `image` unchanged: a stock processor needs the image and the prompt together."""
        return image

    @torch.no_grad()
    def answer_queries(self, images: Sequence[Image.Image], queries: Sequence[Query]) -> list[list[Answer]]:
        """Return greedy answers [image][query]."""
        return [self._answer_image_queries(image, queries) if queries else [] for image in images]

    def _answer_image_queries(self, image: Image.Image, queries: Sequence[Query]) -> list[Answer]:
        first_inputs = self._build_inputs(image, queries[0].prompt)
        other_inputs = [_select_per_token_inputs(self._build_inputs(image, query.prompt)) for query in queries[1:]]
        prompts = [_select_per_token_inputs(first_inputs), *other_inputs]
        prefix_length = self._get_prefix_length(prompts)
        if not prefix_length:
            return [self._answer_query(self._build_inputs(image, query.prompt), query) for query in queries]
        prefix_inputs = {name: values[:, :prefix_length] for name, values in prompts[0].items()}
        cache = self._generate_tokens({**first_inputs, **prefix_inputs}, 1).cache
        return [
            self._answer_query({**prompt, "cache": cache}, query)
            for prompt, query in zip(prompts, queries, strict=True)
        ]

    def _build_inputs(self, image: Image.Image, prompt: str) -> Inputs:
        prompt = strip_control_tokens(prompt, self.tokenizer)
        if self.processor.chat_template:
            inputs = self.processor.apply_chat_template(
                build_conversation(prompt, image),
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
        else:
            inputs = self.processor(images=image, text=prompt, return_tensors="pt")
        return inputs.to(self.hf_model.device, self.hf_model.dtype)

    def _get_prefix_length(self, prompts: Sequence[Inputs]) -> int:
        """Return the token count of the common prefix if it is cacheable and contains the whole image; otherwise 0."""
        is_causal = self.processor.chat_template and not self.hf_model.config.is_encoder_decoder
        if len(prompts) == 1 or not is_causal or not set(prompts[0]) <= CAUSAL_INPUTS:
            return 0
        ids = [prompt["input_ids"][0].tolist() for prompt in prompts]
        prefix_length = len(commonprefix([prompt_ids[:-1] for prompt_ids in ids]))
        image_token = getattr(self.hf_model.config, "image_token_id", None)
        contains_image = image_token in ids[0][:prefix_length] and image_token not in ids[0][prefix_length:]
        return prefix_length if contains_image else 0

    def _answer_query(self, inputs: Inputs, query: Query) -> Answer:
        prompt_end = self.tokenizer.decode(inputs["input_ids"][0, -4:]) if "input_ids" in inputs else ""
        opening_tag = responses.THINK_START if prompt_end.rstrip().endswith(responses.THINK_START) else ""
        criterion = _StopAfterAnswer(self.tokenizer, opening_tag, query.max_tokens)
        limit = responses.MAX_THINKING_TOKENS + MAX_MARKUP_TOKENS + query.max_tokens
        output = self._generate_tokens(inputs, limit, criterion)
        if criterion.first_word_index is None:
            return Answer(None, None)
        text = self.tokenizer.decode(criterion.tokens[criterion.first_word_index :], skip_special_tokens=True)
        margin = compute_yes_margin(output.scores[criterion.first_word_index][0].float(), *self.yes_no_ids)
        return Answer(responses.extract_final_text(text), float(margin.sigmoid()))

    def _generate_tokens(self, inputs: Inputs, max_tokens: int, *criteria: "_StopAfterAnswer") -> Any:
        if "cache" in inputs:
            inputs = {**inputs, "cache": copy.deepcopy(inputs["cache"])}  # generating appends to it
        return self.hf_model.generate(
            **inputs,
            max_new_tokens=max_tokens,
            stopping_criteria=list(criteria),
            eos_token_id=self.end_tokens,
            do_sample=False,
            num_beams=1,
            use_cache=True,
            output_scores=True,
            return_dict_in_generate=True,
        )


class _StopAfterAnswer:
    """A stopping criterion for `generate` that counts a query's tokens from the first word after any reasoning."""

    def __init__(self, tokenizer: Any, opening_tag: str, max_tokens: int) -> None:
        self.tokenizer = tokenizer
        self.opening_tag = opening_tag  # THINK_START if the chat template ends with it, otherwise empty
        self.max_tokens = max_tokens
        self.tokens: list[int] = []
        self.first_word_index: int | None = None  # an index into `tokens`

    def __call__(self, input_ids: Tensor, scores: Any, **options: Any) -> Tensor:
        self.tokens.append(int(input_ids[0, -1]))
        if self.first_word_index is None and self._has_reached_answer():
            self.first_word_index = len(self.tokens) - 1
        is_finished = self.first_word_index is not None and len(self.tokens) - self.first_word_index >= self.max_tokens
        return torch.tensor([is_finished], device=input_ids.device)

    def _has_reached_answer(self) -> bool:
        text = self.opening_tag + self.tokenizer.decode(self.tokens)
        _, reasoning_ended, answer = text.partition(responses.THINK_END)
        if reasoning_ended:
            return not is_markup(answer)
        may_reason = bool(text.strip()) and responses.THINK_START.startswith(text.strip()[: len(responses.THINK_START)])
        return not may_reason


def _select_per_token_inputs(inputs: Inputs) -> dict[str, Tensor]:
    """Return the entries of `inputs` that have the shape [1, token, ...], which excludes pixel values."""
    shape = inputs["input_ids"].shape if "input_ids" in inputs else None
    return {name: value for name, value in inputs.items() if isinstance(value, Tensor) and value.shape[:2] == shape}
