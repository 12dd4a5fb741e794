"""BCR+'s loss terms on the language model."""

import torch
from torch import Tensor

from bcr_core.methods.bcr_plus import losses
from bcr_core.methods.bcr_plus.teacher import Teacher
from bcr_core.methods.bcr_plus.training_set import StepBatch, TrainingSet
from bcr_core.methods.configs.bcr_plus import BcrPlusConfig


class LanguageLoss:
    """The distance from the language model's outputs to the teacher's.

    The adaptive weights are tensors that are updated in place, so that a captured CUDA graph reads the new values.
    """

    def __init__(self, teacher: Teacher, training_set: TrainingSet, config: BcrPlusConfig) -> None:
        self.model = teacher.model
        self.teacher = teacher
        self.training_set = training_set
        self.config = config.language
        self.weights = config.weights

        device = self.model.device
        self.is_biased = [
            question.no_threshold is not None
            and float(self.model.compute_yes_margin(answer.log_probs).sigmoid()) >= self.config.biased_yes_threshold
            for question, answer in zip(training_set.questions, training_set.answers, strict=True)
        ]
        self.no_thresholds = torch.tensor([q.no_threshold or 1.0 for q in training_set.questions], device=device)
        question_weights = [self.config.biased_question_weight**is_biased for is_biased in self.is_biased]
        self.question_weights = torch.tensor(question_weights, device=device)
        self.word_weight = torch.ones((), device=device)
        self.invention_weight = torch.ones((), device=device)
        self.detail_weight = torch.ones((), device=device)
        self.p_yes = torch.full_like(self.no_thresholds, torch.nan)  # the latest value for each question

    def compute_terms(self, batch: StepBatch, tokens: Tensor, features: Tensor) -> dict[str, Tensor]:
        """Return the weighted terms for the tower's `tokens` [view, token, width] and the connector's `features`."""
        prompts = batch.prompts
        turn_features = prompts.compute_features(tokens) if self.model.reads_prompt else [features] * len(prompts.turns)
        logits, states = prompts.compute_output(turn_features, state_depths=self.teacher.config.state_depths)
        first_question = len(batch.captions)
        first_leak = first_question + len(batch.question_indices)

        pairs = list(zip(states, batch.captions, strict=False))
        for state, index in zip(states[first_question:], batch.question_indices, strict=False):
            if not self.is_biased[index]:
                pairs.append((state, self.training_set.answers[index]))
        pairs += zip(states[first_leak:], batch.leaks, strict=True)
        student_states = torch.cat([state for state, _ in pairs])
        teacher_states = torch.cat([output.hidden_states for _, output in pairs])
        caption_logits = torch.cat(logits[:first_question])
        terms = {
            "hidden_state": losses.compute_hidden_state_loss(student_states, teacher_states),
            "caption_kl": losses.compute_caption_kl(caption_logits, torch.cat([c.log_probs for c in batch.captions])),
        }
        multipliers: dict[str, Tensor] = {}
        if len(self.teacher.banned_ids):
            offset = self.config.word_penalty_offset
            terms["word_penalty"] = losses.compute_word_penalty(caption_logits, self.teacher.banned_ids, offset)
            multipliers["word_penalty"] = self.word_weight
        descriptions = torch.cat(logits[: batch.description_count])
        mask, offset = self.teacher.vocabulary.invention_mask, self.config.invention_penalty_offset
        terms["invention_penalty"] = losses.compute_invention_penalty(descriptions, mask, offset)
        multipliers["invention_penalty"] = self.invention_weight
        if len(batch.no_positions):
            terms["answer_margin"] = self._compute_no_loss(batch, torch.cat(logits[first_question:first_leak]))
        if len(batch.yes_positions):
            log_odds = self.model.compute_yes_margin(torch.cat(logits[first_question:first_leak]))
            log_odds = log_odds.index_select(0, batch.yes_positions)
            terms["context_margin"] = losses.compute_yes_loss(log_odds, self.config.yes_margin).mean()
            multipliers["context_margin"] = self.question_weights.max()
        if batch.leaks:
            gains, mask = losses.compute_token_gains(
                torch.cat([turn_logits[:-1] for turn_logits in logits[first_leak:]]),
                torch.cat([leak.log_probs[:-1] for leak in batch.leaks]),
                torch.cat([leak.token_ids for leak in batch.leaks]),
                self.config.unlikely_log_prob,
                self.config.min_log_prob,
            )
            terms["detail_penalty"] = losses.compute_detail_penalty(gains, mask)
            multipliers["detail_penalty"] = self.detail_weight
        return {n: self.weights[n] * multipliers.get(n, 1) * term for n, term in terms.items() if self.weights[n]}

    def _compute_no_loss(self, batch: StepBatch, logits: Tensor) -> Tensor:
        """Return half the weighted sum over `logits` [question, vocabulary]; a name has two questions per batch."""
        log_odds = self.model.compute_yes_margin(logits).index_select(0, batch.no_positions)
        self.p_yes.index_copy_(0, batch.no_indices, log_odds.detach().sigmoid())
        thresholds = self.no_thresholds.index_select(0, batch.no_indices)
        hinges = losses.compute_no_loss(log_odds, thresholds, self.config.no_margin)
        return (self.question_weights.index_select(0, batch.no_indices) * hinges).sum() / 2

    def get_metrics(self) -> dict[str, float]:
        """Return the largest latest P(yes) among the questions that specify the answer's format."""
        values = self.p_yes[(self.no_thresholds <= self.config.noun_no_threshold) & ~self.p_yes.isnan()]
        return {"P(yes)": float(values.max())} if len(values) else {}
