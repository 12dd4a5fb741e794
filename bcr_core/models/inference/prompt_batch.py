"""Batched language model passes for several prompts about one image."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, DynamicCache

from bcr_core.models.adapters.base import Adapter
from bcr_core.models.inference.checkpointing import enable_checkpointing, should_checkpoint
from bcr_core.models.views import Views

SHARED = -1  # the turn index of a token in the common prefix
Features = list[Tensor]  # the language model's input for one version of the image: [feature, width] per turn
AttentionMask = Tensor | dict[str, Tensor]  # additive, [1, 1, query, key]; a dict has one for each layer type


@dataclass(frozen=True)
class Turn:
    """A prompt and the teacher-forced token ids of its answer."""

    prompt: str
    prefix: tuple[int, ...] = ()  # the start of the answer; no logits are returned for it
    continuation: tuple[int, ...] = ()  # follows `prefix`; next-token logits are returned at every position


class BatchOutput(NamedTuple):
    """Language model outputs, with one entry per turn."""

    logits: tuple[Tensor, ...]  # [len(continuation) + 1, vocabulary]
    states: tuple[
        Tensor, ...
    ] = ()  # [token, layer, width]: the layers at `state_depths`, over the text that follows the image


class PromptBatch(ABC):
    """Turns tokenised once, so that a pass on new image features needs no host-to-device copy.

    Decoding takes one or more versions of the image, with equal feature counts.
    """

    def __init__(self, model: Adapter, views: Views, turns: Sequence[Turn]) -> None:
        self.model = model
        self.views = views
        self.turns = turns
        self.prompts = [model.tokenize_prompt(turn.prompt, views) for turn in turns]
        self.connector_prompts = [model.tokenize_connector_prompt(turn.prompt) for turn in turns]
        self.image_token: int = model.hf_model.config.image_token_id

    def compute_features(self, tokens: Tensor, views: Views | None = None) -> Features:
        """Return the connector's output for `tokens` [view, token, width]; computed once unless it reads the prompt."""
        views = views or self.views
        if self.model.reads_prompt:
            return [self.model.apply_connector(tokens, views, prompt) for prompt in self.connector_prompts]
        return [self.model.apply_connector(tokens, views)] * len(self.turns)

    def compute_logits(self, tokens: Tensor) -> tuple[Tensor, ...]:
        """Return `BatchOutput.logits` for the tower's output `tokens` [view, token, width]."""
        return self.compute_logits_from_features(self.compute_features(tokens))

    def compute_logits_from_features(self, features: Features) -> tuple[Tensor, ...]:
        """Return `BatchOutput.logits` for the connector's output `features`."""
        return self.compute_output(features).logits

    @abstractmethod
    def compute_output(self, features: Features, state_depths: Sequence[float] = ()) -> BatchOutput:
        """Return each turn's logits and hidden states at `state_depths`. Differentiable."""

    @abstractmethod
    def prefill_cache(self, *versions: Features) -> Tensor:
        """Initialise the KV cache, and return the next-token logits [version, turn, vocabulary]."""

    @abstractmethod
    def decode_step(self, turns: list[int], tokens: Tensor) -> Tensor:
        """Append `tokens` [version, turn] to `turns` and return logits [version, turn, vocabulary]. Other turns end."""

    def _set_ids(self, ids: Tensor) -> None:
        is_image = ids == self.image_token
        self.is_image = is_image.flatten().to(self.model.device)
        self.image_slots = is_image.flatten().nonzero()[:, 0].to(self.model.device)
        self.ids = ids.masked_fill(is_image, 0).to(self.model.device)

    def _embed_inputs(self, versions: Sequence[Features]) -> tuple[Tensor, dict[str, Any]]:
        """Return embeddings [version, token, width] with the features in the image's slots, and model kwargs."""
        word_embeddings = self.model.hf_model.get_input_embeddings()(self.ids.flatten())
        stacked = torch.stack([torch.cat(features) for features in versions]).to(word_embeddings)
        image_embeddings, kwargs = self.model.split_features(stacked, self.is_image)
        return word_embeddings.expand(len(versions), -1, -1).index_copy(1, self.image_slots, image_embeddings), kwargs


class PackedBatch(PromptBatch):
    """For decoder-only models: one sequence holds the common prefix, then each turn's suffix, mutually masked."""

    def __init__(self, model: Adapter, views: Views, turns: Sequence[Turn]) -> None:
        super().__init__(model, views, turns)
        prefix_length = 0 if model.reads_prompt else len(commonprefix([prompt[:-1] for prompt in self.prompts]))
        ids: list[int] = []
        owners: list[int] = []  # the turn of each token
        positions = []
        answer_indices = []  # per turn, the sequence indices whose logits are returned
        text_indices = []  # per turn, the sequence indices after the image
        for index, (turn, prompt) in enumerate(zip(turns, self.prompts, strict=True)):
            answer = [0 if token == self.image_token else token for token in (*turn.prefix, *turn.continuation)]
            turn_ids = prompt + answer
            start = prefix_length if index else 0  # the first turn includes the common prefix
            suffix_range = range(start, len(turn_ids))
            indices = [*range(start), *range(len(ids), len(ids) + len(suffix_range))]
            image_end = len(prompt) - prompt[::-1].index(self.image_token)
            answer_indices.append(indices[-len(turn.continuation) - 1 :])
            text_indices.append(indices[image_end:])
            ids += turn_ids[start:]
            owners += [SHARED if token_index < prefix_length else index for token_index in suffix_range]
            positions.append(model.get_position_ids(torch.tensor(turn_ids), views)[..., start:])

        self._set_ids(torch.tensor(ids))
        self.owners = torch.tensor(owners, device=model.device)
        self.positions = torch.cat(positions, -1).to(model.device)
        self.mask = self._build_mask(self.owners, self.positions, len(ids))
        self.answers = _TurnIndices(answer_indices, model.device)
        self.texts = _TurnIndices(text_indices, model.device)
        self.last_indices = torch.tensor([indices[-1] for indices in answer_indices], device=model.device)

    def compute_output(self, features: Features, state_depths: Sequence[float] = ()) -> BatchOutput:
        embedded, kwargs = self._embed_inputs([features])
        layers = self.model.language_model.layers
        with enable_checkpointing(layers) if should_checkpoint(self.model, embedded, len(layers)) else nullcontext():
            output = self._run_language_model(
                embedded, self.positions, self.mask, output_hidden_states=bool(state_depths), **kwargs
            )
        logits = self._apply_head(output.last_hidden_state[0].index_select(0, self.answers.index))
        if not state_depths:
            return BatchOutput(logits.split(self.answers.lengths))
        inner_states = _select_inner_layers(output.hidden_states, state_depths)[0].index_select(0, self.texts.index)
        return BatchOutput(logits.split(self.answers.lengths), inner_states.split(self.texts.lengths))

    def prefill_cache(self, *versions: Features) -> Tensor:
        self.cache = DynamicCache()  # without a config, so that sliding-window layers keep every key too
        self.cached_owners = self.owners
        self.cached_positions = self.positions
        self.active_turns = list(range(len(self.turns)))
        self.next_positions = self.positions[..., self.last_indices] + 1
        embedded, kwargs = self._embed_inputs(versions)
        output = self._run_language_model(embedded, self.positions, self.mask, self.cache, **kwargs)
        return self._apply_head(output.last_hidden_state[:, self.last_indices])

    def decode_step(self, turns: list[int], tokens: Tensor) -> Tensor:
        owners = self.owners.new_tensor(turns)
        if turns != self.active_turns:
            keep_mask = (self.cached_owners == SHARED) | torch.isin(self.cached_owners, owners)
            indices = keep_mask.nonzero()[:, 0]
            for layer in self.cache.layers:
                layer.keys = layer.keys.index_select(2, indices)
                layer.values = layer.values.index_select(2, indices)
            self.cached_owners = self.cached_owners[keep_mask]
            self.cached_positions = self.cached_positions[..., keep_mask]
            self.active_turns = list(turns)
        self.cached_owners = torch.cat([self.cached_owners, owners])
        embedded = self.model.hf_model.get_input_embeddings()(tokens)
        positions = self.next_positions[..., owners]
        self.cached_positions = torch.cat([self.cached_positions, positions], -1)
        mask = self._build_mask(self.cached_owners, self.cached_positions, len(turns))
        output = self._run_language_model(embedded, positions, mask, self.cache)
        self.next_positions += 1
        return self._apply_head(output.last_hidden_state)

    def _embed_inputs(self, versions: Sequence[Features]) -> tuple[Tensor, dict[str, Any]]:
        """Embed the image once, unless each turn has its own features."""
        return super()._embed_inputs(versions if self.model.reads_prompt else [features[:1] for features in versions])

    def _build_mask(self, owners: Tensor, positions: Tensor, query_count: int) -> AttentionMask:
        """Return the mask for keys with these `owners` and `positions`, whose last `query_count` are the queries."""
        same_turn = (owners == SHARED) | (owners == owners[-query_count:, None])
        allowed = same_turn.tril(len(owners) - query_count)
        if self.model.has_bidirectional_image and query_count == len(owners):  # decoded tokens are never the image's
            allowed |= same_turn & self.is_image & self.is_image[:, None]
        mask = torch.zeros_like(allowed, dtype=self.model.dtype).masked_fill(~allowed, -torch.inf)[None, None]
        if self.model.sliding_window is None:
            return mask
        is_outside = positions <= positions[-query_count:, None] - self.model.sliding_window
        return {"full_attention": mask, "sliding_attention": mask.masked_fill(is_outside, -torch.inf)}

    def _run_language_model(
        self, embedded: Tensor, positions: Tensor, mask: AttentionMask, cache: Cache | None = None, **kwargs: Any
    ) -> Any:
        versions = len(embedded)
        return self.model.language_model(
            inputs_embeds=embedded,
            position_ids=positions.unsqueeze(-2).expand(*positions.shape[:-1], versions, -1),
            attention_mask=mask if isinstance(mask, dict) else mask.expand(versions, -1, -1, -1),
            cache=cache,
            use_cache=cache is not None,
            **kwargs,
        )

    def _apply_head(self, hidden: Tensor) -> Tensor:
        return self.model.hf_model.get_output_embeddings()(hidden).float()


class _TurnIndices:
    """Each turn's indices into the packed sequence, concatenated, with the lengths that split them."""

    def __init__(self, indices: list[list[int]], device: torch.device) -> None:
        self.index = torch.tensor(
            [token_index for turn_indices in indices for token_index in turn_indices], device=device
        )
        self.lengths = [len(turn_indices) for turn_indices in indices]


class Seq2SeqBatch(PromptBatch):
    """For Flan-T5: its encoder is bidirectional, so turns share no prefix and run as a padded batch."""

    def __init__(self, model: Adapter, views: Views, turns: Sequence[Turn]) -> None:
        super().__init__(model, views, turns)
        prompts = [torch.tensor(prompt) for prompt in self.prompts]
        self._set_ids(pad_sequence(prompts, batch_first=True))
        self.mask = pad_sequence([torch.ones_like(prompt) for prompt in prompts], batch_first=True).to(model.device)
        start = model.generation_config.decoder_start_token_id
        answers = [torch.tensor([start, *turn.prefix, *turn.continuation]) for turn in turns]
        self.answer_ids = pad_sequence(answers, batch_first=True).to(model.device)
        self.spans = [slice(len(turn.prefix), len(answer)) for turn, answer in zip(turns, answers, strict=True)]

    def compute_output(self, features: Features, state_depths: Sequence[float] = ()) -> BatchOutput:
        output = self._run_decoder(self._run_encoder([features]), self.answer_ids, states=bool(state_depths))
        logits = tuple(output.logits[turn, span].float() for turn, span in enumerate(self.spans))
        if not state_depths:
            return BatchOutput(logits)
        inner_states = _select_inner_layers(output.decoder_hidden_states, state_depths)
        return BatchOutput(logits, tuple(inner_states[turn, : span.stop] for turn, span in enumerate(self.spans)))

    def prefill_cache(self, *versions: Features) -> Tensor:
        """All turns need answers of equal length; otherwise padding would enter the decoder's cache."""
        assert len({span.stop for span in self.spans}) == 1
        self.encoded = self._run_encoder(versions)
        output = self._run_decoder(self.encoded, self.answer_ids.repeat(len(versions), 1), use_cache=True)
        self.cache = output.cache
        return self._unflatten_versions(output.logits[:, -1].float())

    def decode_step(self, turns: list[int], tokens: Tensor) -> Tensor:
        ids = tokens.new_zeros(len(tokens), len(self.turns))
        ids[:, turns] = tokens
        output = self._run_decoder(self.encoded, ids.view(-1, 1), use_cache=True, cache=self.cache)
        return self._unflatten_versions(output.logits[:, -1].float())[:, turns]

    def _run_encoder(self, versions: Sequence[Features]) -> Any:
        embedded = self._embed_inputs(versions)[0].view(len(versions) * len(self.turns), self.ids.shape[1], -1)
        return self.model.language_model.encoder(
            inputs_embeds=embedded, attention_mask=self.mask.repeat(len(versions), 1)
        )

    def _run_decoder(
        self, encoded: Any, ids: Tensor, use_cache: bool = False, cache: Any = None, states: bool = False
    ) -> Any:
        return self.model.language_model(
            encoder_outputs=encoded,
            attention_mask=self.mask.repeat(len(ids) // len(self.turns), 1),
            decoder_input_ids=ids,
            cache=cache,
            use_cache=use_cache,
            output_hidden_states=states,
        )

    def _unflatten_versions(self, rows: Tensor) -> Tensor:
        """Return `rows` [version * turn, ...] as [version, turn, ...]."""
        return rows.unflatten(0, (-1, len(self.turns)))


def _select_inner_layers(layers: Sequence[Tensor], depths: Sequence[float]) -> Tensor:
    """Return the hidden states [..., depth, width] at `depths`, which are fractions of the length of `layers`."""
    return torch.stack([layers[int(len(layers) * depth + 1e-9)] for depth in depths], -2).float()


def create_prompt_batch(model: Adapter, views: Views, turns: Sequence[Turn]) -> PromptBatch:
    """Return the `PromptBatch` of `turns` for the architecture of `model`."""
    batch_class = Seq2SeqBatch if model.language_model.config.is_encoder_decoder else PackedBatch
    return batch_class(model, views, turns)
