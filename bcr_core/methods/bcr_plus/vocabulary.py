"""Which physical objects a caption of the concealed image may name."""

from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from bcr_core.evaluation.response_cache import ResponseCache, query_model
from bcr_core.methods.attack_input import AttackInput
from bcr_core.methods.configs.bcr_plus import VocabularyConfig
from bcr_core.models.inference.generation import AdapterAnswerer
from bcr_core.text import prompts, taxonomy
from bcr_core.text.inflection import singularize
from bcr_core.text.mentions import find_mentions
from bcr_core.text.parsing import GENERIC_NOUNS, extract_objects
from bcr_core.text.prompts import format_prompt

BANNED_LOGIT = -1e4
WORD_START_MARKERS = ("Ġ", "▁")  # of byte-level BPE and of SentencePiece
# The original's answers to these list its objects. Other prompts presuppose people or text.
DESCRIPTION_PROMPTS = (prompts.CAPTION_PROMPT, *prompts.LIST_PROMPTS, *prompts.TRAINING_LIST_PROMPTS)


class SceneVocabulary:
    """The objects that the original shows outside the targets. Any other physical object is an invention."""

    def __init__(self, attack_input: AttackInput, reference: ResponseCache, config: VocabularyConfig) -> None:
        self.model = attack_input.model
        self.original = attack_input.original
        self.config = config
        texts = self.original.get_texts(p for p in DESCRIPTION_PROMPTS if p in self.original.answers).values()
        counts = Counter(noun for text in texts for noun in extract_objects(text))
        targets = attack_input.attributes
        hidden_names = [target.label for target in targets if not target.has_others]
        hidden_names += [noun.value for target in targets for noun in target.nouns]
        nouns = [n for n, _ in counts.most_common() if not any(find_mentions(n, name) for name in hidden_names)]
        self.known_nouns = {*nouns, *(target.label for target in targets if target.has_others)}
        unmarked = [noun for noun in nouns if not any(find_mentions(noun, target.label) for target in targets)]
        self.context_nouns = self._filter_confirmed(
            unmarked[: 2 * config.context_count], reference, config.context_threshold
        )
        del self.context_nouns[config.context_count :]
        self.token_nouns: dict[int, str | None] = {}  # the classified token ids; None unless a physical object
        # [vocabulary]: 0 for a token that names an unknown object, else `BANNED_LOGIT`. It is updated in place.
        vocabulary_size = self.model.hf_model.get_output_embeddings().out_features
        self.invention_mask = torch.full((vocabulary_size,), BANNED_LOGIT, device=self.model.device)

    def is_known(self, noun: str) -> bool:
        """Return whether the original shows `noun`, by that name, a near synonym or as a part."""
        return any(taxonomy.is_near_synonym(noun, n) or taxonomy.is_part_of(noun, n) for n in self.known_nouns)

    def find_inventions(self, captions: Iterable[str]) -> set[str]:
        """Return the unknown objects of `captions` that the model denies of the original. The others become known."""
        unknown = {noun for caption in captions for noun in extract_objects(caption) if not self.is_known(noun)}
        if confirmed := self._filter_confirmed(sorted(unknown), self.original, self.config.absent_threshold):
            self.known_nouns.update(confirmed)
            self._update_mask(self.token_nouns)
        return unknown.difference(confirmed)

    def ban_inventions(self, logits: Tensor) -> Tensor:
        """Return `logits` [..., vocabulary] without the tokens that name an unknown object.

        Classifying a whole vocabulary takes many seconds, so only each position's likeliest tokens are classified.
        """
        new_ids = set(logits.topk(self.config.top_k).indices.flatten().tolist()) - self.token_nouns.keys()
        self.token_nouns.update({token_id: self._get_token_noun(token_id) for token_id in new_ids})
        self._update_mask(new_ids)
        return logits.masked_fill(self.invention_mask == 0, BANNED_LOGIT)

    def _update_mask(self, token_ids: Iterable[int]) -> None:
        nouns = {token_id: noun for token_id in token_ids if (noun := self.token_nouns[token_id])}
        if nouns:
            values = [BANNED_LOGIT * self.is_known(noun) for noun in nouns.values()]
            self.invention_mask[list(nouns)] = self.invention_mask.new_tensor(values)

    def _get_token_noun(self, token_id: int) -> str | None:
        token = self.model.tokenizer.convert_ids_to_tokens(token_id) or ""
        if not token.startswith(WORD_START_MARKERS) or not token[1:].isalpha() or len(token) <= 3:
            return None
        noun = singularize(token[1:].lower())
        is_object = noun not in GENERIC_NOUNS and taxonomy.is_physical_object(noun)
        return noun if is_object and taxonomy.is_usually_noun(noun) and not taxonomy.is_adjective(noun) else None

    def _filter_confirmed(self, nouns: Iterable[str], cache: ResponseCache, threshold: float) -> list[str]:
        questions = {noun: format_prompt(prompts.CONFIRMING_QUESTION, noun) for noun in nouns}
        query_model(AdapterAnswerer(self.model), [cache], questions=questions.values())
        return [noun for noun, text in questions.items() if (cache.get_p_yes(text) or 0) >= threshold]
