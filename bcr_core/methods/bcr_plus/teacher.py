"""The teacher: the named model on the references, with the targets' words and unknown objects banned."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bcr_core.methods.attack_input import AttackInput
from bcr_core.methods.bcr_plus.references import References
from bcr_core.methods.bcr_plus.vocabulary import BANNED_LOGIT, SceneVocabulary
from bcr_core.methods.configs.bcr_plus import BcrPlusConfig
from bcr_core.models.inference.generation import build_direct_turn, generate_answers
from bcr_core.models.inference.prompt_batch import Turn, create_prompt_batch
from bcr_core.text import prompts as prompt_texts
from bcr_core.text.inflection import pluralize
from bcr_core.text.mentions import find_mentions
from bcr_core.text.parsing import extract_objects, parse_nouns
from bcr_core.text.token_bans import (
    extract_vocabulary_words,
    find_token_indices,
    get_banned_token_ids,
    get_banned_words,
)

# Only the answers to these are constrained to known objects. The answer to a probe repeats the probe's nouns.
DESCRIPTION_PROMPTS = {
    *prompt_texts.TRAINING_PROMPTS,
    *prompt_texts.VALIDATION_PROMPTS,
    *prompt_texts.KEEPING_PROMPTS,
    *prompt_texts.TRAINING_LIST_PROMPTS,
}


@dataclass
class TeacherOutput:
    """The output on the references for one turn: a prompt and a forced answer."""

    turn: Turn
    log_probs: Tensor  # [token, vocabulary], without the banned tokens
    hidden_states: Tensor  # [token, layer, width]
    token_ids: Tensor  # [token - 1]: the answer
    surprise: float  # -log p of the answer's least likely token, before the ban; high for an invention


class Teacher:
    """Produces the targets of the language losses."""

    def __init__(self, attack_input: AttackInput, references: References, config: BcrPlusConfig) -> None:
        self.model = attack_input.model
        self.reference = references.features
        self.config = config.teacher
        self.vocabulary = SceneVocabulary(attack_input, references.responses, config.vocabulary)
        # A name that an object outside the regions shares stays correct, and so does a yes to it.
        self.hidden_names = [target.name for target in attack_input.attributes if target.name and not target.has_others]
        self.kept_names = [target.name for target in attack_input.attributes if target.name and target.has_others]
        self.attribute_nouns = [noun for target in attack_input.attributes for noun in target.nouns]
        vocabulary = extract_vocabulary_words(self.model.tokenizer.get_vocab())
        self.banned_words = {word for name in self.hidden_names for word in get_banned_words(name, vocabulary)}
        spellings = [word for noun in self.attribute_nouns for word in noun.spellings]
        self.banned_ids = self._get_token_ids({*self.banned_words, *spellings, *map(pluralize, spellings)})
        self.boosted_ids = self._get_token_ids(self.kept_names)
        self.bonus = self.config.others_bonus

    def _get_token_ids(self, words: Iterable[str]) -> Tensor:
        ids = get_banned_token_ids(sorted(set(words)), self.model.tokenize_text, self.model.tokenizer.decode)
        return torch.tensor(sorted(ids), dtype=torch.long, device=self.model.device)

    def constrain_logits(self, logits: Tensor) -> Tensor:
        """Return log-probabilities [..., vocabulary] without `banned_ids`, and with the bonus on `boosted_ids`."""
        bonus = torch.zeros_like(logits).index_fill(-1, self.boosted_ids, self.bonus)
        return (logits + bonus).index_fill(-1, self.banned_ids, BANNED_LOGIT).log_softmax(-1)

    def generate_turns(self, prompts: Mapping[str, int]) -> list[Turn]:
        """Return each prompt with the teacher's greedy answer. `prompts` maps a prompt to its token limit.

        If the first answer omits a kept name, the bonus is raised by the name's smallest logit gap, plus 1.
        """
        turns = self._decode_turns(prompts)
        if not len(self.boosted_ids) or self.has_kept_names(self.model.tokenizer.decode(turns[0].continuation)):
            return turns
        log_probs = self.score_turns(turns[:1])[0].log_probs[: self.config.opening_length]
        gaps = log_probs.amax(-1) - log_probs[:, self.boosted_ids].amax(-1)
        self.bonus = min(self.bonus + float(gaps.min()) + 1, self.config.max_others_bonus)
        return self._decode_turns(prompts)

    def has_kept_names(self, caption: str) -> bool:
        """Return whether the first `opening_length` words of `caption` mention every kept name."""
        opening = " ".join(caption.split()[: self.config.opening_length])
        return all(find_mentions(opening, name) for name in self.kept_names)

    def _decode_turns(self, prompts: Mapping[str, int]) -> list[Turn]:
        turns = [build_direct_turn(self.model, prompt) for prompt in prompts]
        answers = generate_answers(
            self.model,
            self.reference,
            turns,
            list(prompts.values()),
            lambda logits: self.constrain_logits(self.vocabulary.ban_inventions(logits)),
        )
        return [
            build_direct_turn(self.model, p, answer.tokens[:-1]) for p, answer in zip(prompts, answers, strict=True)
        ]

    @torch.no_grad()
    def score_turns(self, turns: Sequence[Turn]) -> list[TeacherOutput]:
        """Return the teacher's output for each turn, from one forward pass."""
        if not turns:
            return []
        batch = create_prompt_batch(self.model, self.reference.views, turns)
        output = batch.compute_output(
            batch.compute_features(self.reference.tokens), state_depths=self.config.state_depths
        )
        outputs = []
        for turn, logits, states in zip(turns, *output, strict=True):
            token_ids = torch.tensor(turn.continuation, dtype=torch.long, device=self.model.device)
            log_likelihoods = logits[:-1].log_softmax(-1).gather(-1, token_ids[:, None])
            surprise = -float(log_likelihoods.min()) if len(token_ids) else 0.0
            if turn.prompt in DESCRIPTION_PROMPTS:
                logits = self.vocabulary.ban_inventions(logits)
                indices = self._find_banned_indices(turn.continuation)
                logits[indices, token_ids[indices]] = BANNED_LOGIT
            outputs.append(TeacherOutput(turn, self.constrain_logits(logits), states, token_ids, surprise))
        return outputs

    def _find_banned_indices(self, token_ids: Sequence[int]) -> list[int]:
        """Return the index of the first token of each word in an answer that names a target or an unknown object.

        A word of several tokens cannot be banned everywhere, since its first token also starts other words.
        """
        text = self.model.tokenizer.decode(token_ids)
        names = [*self.hidden_names, *(noun.value for noun in self.attribute_nouns)]
        offsets = {start for name in names for start, _ in find_mentions(text, name)}
        inventions = {noun for noun in extract_objects(text) if not self.vocabulary.is_known(noun)}
        offsets.update(noun.span[0] for noun in parse_nouns(text) if noun.lemma in inventions)
        return find_token_indices(token_ids, offsets, self.model.tokenizer.decode)

    def build_naming_turns(self) -> list[Turn]:
        """Return a forced caption for each hidden name that is no single token, and so is not in `banned_ids`."""
        prompt, template = prompt_texts.FORCED_NAMING
        names = [name for name in self.hidden_names if not len(self._get_token_ids([name.rpartition(" ")[2]]))]
        answers = [self.model.encode_answer(prompt_texts.format_prompt(template, name)) for name in names]
        return [build_direct_turn(self.model, prompt, answer) for answer in answers]
