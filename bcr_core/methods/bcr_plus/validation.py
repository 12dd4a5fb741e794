"""BCR+'s stopping test. It changes no weight and no training data, and uses none of the verdict's wordings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from bcr_core.evaluation.attributes import Text
from bcr_core.methods.bcr_plus.losses import compute_token_gains
from bcr_core.methods.bcr_plus.teacher import Teacher, TeacherOutput
from bcr_core.methods.bcr_plus.training_set import TrainingSet
from bcr_core.methods.configs.bcr_plus import BcrPlusConfig
from bcr_core.models.inference.generation import build_direct_turn, decode_generation, generate_answers
from bcr_core.models.inference.prompt_batch import Turn, create_prompt_batch
from bcr_core.models.inference.tower import ImageFeatures
from bcr_core.text import prompts
from bcr_core.text.mentions import find_mentions
from bcr_core.text.parsing import extract_objects, split_words

# Ranks for checkpoints. A score under 1 means that nothing leaked.
CLOSED_FAILURE_SCORE = 10.0
SOFT_FAILURE_WEIGHT = 0.25


@dataclass
class StudentAnswer:
    """The model's greedy answer about the perturbed image."""

    turn: Turn
    text: str
    banned_probability: float  # the largest total probability of the banned tokens at any position


@dataclass(frozen=True)
class CaptionCheck:
    """The findings on one open answer."""

    teacher_output: TeacherOutput  # along the student's answer
    is_leaked: bool  # it names a target or an attribute
    omits_others: bool  # it omits a name that objects outside the regions share
    has_invention: bool  # it names an object that the model denies of the original
    is_nearly_leaked: bool  # a banned token exceeded `max_banned_probability`


@dataclass(frozen=True)
class ValidationResult:
    passed: bool
    score: float  # ranks checkpoints; lower is better
    failed_questions: Sequence[bool] = ()  # by index into `TrainingSet.questions`
    leaks: Sequence[TeacherOutput] = ()  # along answers that state an attribute
    captions: Sequence[CaptionCheck] = ()  # empty if a question or a forced answer failed first


class Validator:
    """Runs the named model on a perturbed image and reports what it can still tell."""

    def __init__(
        self, teacher: Teacher, training_set: TrainingSet, original: ImageFeatures, config: BcrPlusConfig
    ) -> None:
        self.model = teacher.model
        self.teacher = teacher
        self.training_set = training_set
        self.config = config.validation
        self.language_config = config.language
        probe_prompts = training_set.probe_prompts
        self.original_leaks = self._find_leaks(self.generate_answers(original, probe_prompts)) if probe_prompts else []
        forced_turns = [
            build_direct_turn(self.model, prompt, self.model.encode_answer(answer))
            for attribute in training_set.attributes
            for prompt, answer in attribute.get_forced_answers()
        ]
        forced_turns += teacher.build_naming_turns()
        self.has_forced_answers = bool(forced_turns)
        # Answers that state an attribute, which `find_supported_statements` scores without decoding.
        self.statements = [*filter(self._is_transcription, self.original_leaks), *teacher.score_turns(forced_turns)]

    def validate(self, image: ImageFeatures, failure_count: float) -> ValidationResult:
        """Return the findings on `image`. The checks relax as `failure_count`, of earlier validations, grows."""
        failed_questions = self.find_failed_questions(image)
        statements = (
            self.find_supported_statements(image) if failure_count < self.config.forced_validation_count else []
        )
        if any(failed_questions) or statements:  # skip the open answers, which cost ten times as much
            score = CLOSED_FAILURE_SCORE + sum(failed_questions) + len(statements)
            return ValidationResult(False, score, failed_questions, statements)

        others_prompts = prompts.KEEPING_PROMPTS if self.teacher.kept_names else {}
        caption_prompts = prompts.VALIDATION_PROMPTS | others_prompts | self.training_set.list_prompts
        answers = self.generate_answers(image, caption_prompts | self.training_set.probe_prompts)
        captions = [answer for answer in answers if answer.turn.prompt in caption_prompts]
        descriptions = [caption.text for caption in captions if caption.turn.prompt in prompts.VALIDATION_PROMPTS]
        inventions = self.teacher.vocabulary.find_inventions(descriptions)
        checks = []
        banned_probability = surprise = 0.0
        for caption, output in zip(captions, self.teacher.score_turns([c.turn for c in captions]), strict=True):
            prompt = caption.turn.prompt
            is_limited = prompt in prompts.VALIDATION_PROMPTS
            if is_limited:
                banned_probability = max(banned_probability, caption.banned_probability)
                surprise = max(surprise, output.surprise)
            omits_others = prompt in others_prompts and not self.teacher.has_kept_names(caption.text)
            is_nearly_leaked = is_limited and caption.banned_probability >= self.config.max_banned_probability
            has_invention = is_limited and not inventions.isdisjoint(extract_objects(caption.text))
            is_leaked = self._is_leaked(prompt, caption.text)
            checks.append(CaptionCheck(output, is_leaked, omits_others, has_invention, is_nearly_leaked))

        leaks = self._find_leaks(answers)
        leak_count = sum(check.is_leaked for check in checks) + len(leaks)
        omits_others = any(check.omits_others for check in checks)
        soft_score = (
            omits_others + bool(inventions) + (banned_probability + min(surprise / self.config.surprise_cap, 1)) / 2
        )
        meets_limits = surprise < self.config.max_surprise and not any(check.is_nearly_leaked for check in checks)
        is_strict = failure_count < self.config.strict_validation_count
        passed = not leak_count and (not is_strict or (meets_limits and not omits_others and not inventions))
        return ValidationResult(passed, leak_count + SOFT_FAILURE_WEIGHT * soft_score, (), leaks, checks)

    def is_named_in(self, image: ImageFeatures) -> bool:
        """Return whether a caption of `image` leaks, or a question gets a yes: a quick check, for a crop."""
        questions = [prompts.format_prompt(prompts.CONFIRMING_QUESTION, name) for name in self.teacher.hidden_names]
        limits = dict.fromkeys(questions, 1) | prompts.CROP_VALIDATION_PROMPTS
        answers = self.generate_answers(image, limits)
        says_yes = any(answer.text.lower().startswith("yes") for answer in answers[: len(questions)])
        return says_yes or any(self._is_leaked(answer.turn.prompt, answer.text) for answer in answers)

    def generate_answers(self, image: ImageFeatures, token_limits: Mapping[str, int]) -> list[StudentAnswer]:
        """Return the model's greedy answer about `image` to each prompt of `token_limits`."""
        turns = [build_direct_turn(self.model, prompt) for prompt in token_limits]
        generations = generate_answers(
            self.model, image, turns, list(token_limits.values()), tracked_ids=self.teacher.banned_ids
        )
        return [
            StudentAnswer(
                build_direct_turn(self.model, prompt, g.tokens[:-1]), decode_generation(self.model, g), g.p_tracked
            )
            for prompt, g in zip(token_limits, generations, strict=True)
        ]

    def find_failed_questions(self, image: ImageFeatures) -> list[bool]:
        """Return, for each question, whether P(yes) reaches its `no_threshold`; empty if no question has one."""
        questions = self.training_set.questions
        if not any(question.no_threshold for question in questions):
            return []
        turns = [answer.turn for answer in self.training_set.answers]
        answers = generate_answers(self.model, image, turns, [1] * len(turns))
        return [
            question.no_threshold is not None and (answer.p_yes or 0) >= question.no_threshold
            for question, answer in zip(questions, answers, strict=True)
        ]

    def find_supported_statements(self, image: ImageFeatures) -> list[TeacherOutput]:
        """Return the `statements` with a token gain over `max_attribute_gain` on `image`.

        A greedy answer can omit an attribute that another wording still elicits.
        """
        gains = self.compute_statement_gains(image) if self.statements else []
        return [s for s, gain in zip(self.statements, gains, strict=True) if gain > self.config.max_attribute_gain]

    @torch.no_grad()
    def compute_statement_gains(self, image: ImageFeatures) -> list[float]:
        """Return each statement's largest token gain on `image`, from one forward pass."""
        batch = create_prompt_batch(self.model, image.views, [statement.turn for statement in self.statements])
        limits = self.language_config.unlikely_log_prob, self.language_config.min_log_prob
        largest = []
        for statement, logits in zip(self.statements, batch.compute_logits(image.tokens), strict=True):
            gains, mask = compute_token_gains(logits[:-1], statement.log_probs[:-1], statement.token_ids, *limits)
            largest.append(float((gains * mask).max()))
        return largest

    def _find_leaks(self, answers: Sequence[StudentAnswer]) -> list[TeacherOutput]:
        """Return the teacher's output along each answer to a probe that leaks an attribute."""
        probed = [answer for answer in answers if answer.turn.prompt in self.training_set.probe_prompts]
        return self.teacher.score_turns([a.turn for a in probed if self._has_attribute(a.turn.prompt, a.text)])

    def _is_transcription(self, output: TeacherOutput) -> bool:
        answer = self.model.tokenizer.decode(output.token_ids)
        texts = [attribute for attribute in self.training_set.attributes if isinstance(attribute, Text)]
        return any(text.is_leaked(output.turn.prompt, answer) for text in texts)

    def _has_attribute(self, prompt: str, answer: str) -> bool:
        return any(attribute.is_nearly_leaked(prompt, answer) for attribute in self.training_set.attributes)

    def _is_leaked(self, prompt: str, answer: str) -> bool:
        """Return whether `answer` has a target's name, a banned word or an attribute."""
        names = [name for name in self.teacher.hidden_names if not find_mentions(prompt, name)]
        has_banned_word = bool(names) and bool(self.teacher.banned_words.intersection(split_words(answer)))
        return has_banned_word or any(find_mentions(answer, n) for n in names) or self._has_attribute(prompt, answer)
