"""The prompts and teacher outputs that BCR+ trains on. None of the wordings is the verdict's."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bcr_core.methods.attack_input import AttackInput
from bcr_core.methods.bcr_plus.teacher import Teacher, TeacherOutput
from bcr_core.methods.configs.bcr_plus import LanguageConfig
from bcr_core.models.inference.generation import build_direct_turn
from bcr_core.models.inference.prompt_batch import PromptBatch, create_prompt_batch
from bcr_core.text import prompts
from bcr_core.text.prompts import format_prompt


@dataclass(frozen=True)
class Question:
    """A yes/no question."""

    text: str
    half: int  # 0 or 1; see `LanguageConfig.question_halves`
    no_threshold: float | None  # the P(yes) under which the answer counts as no; None if yes is correct


@dataclass
class StepBatch:
    """The turns of one step, behind one copy of the image: the captions, then the questions, then the leaks."""

    prompts: PromptBatch
    captions: list[TeacherOutput]  # descriptions of the whole image, then answers to probes
    description_count: int
    question_indices: list[int]  # into `TrainingSet.questions`
    leaks: list[TeacherOutput]
    no_positions: Tensor  # into `question_indices`: the questions that must get a no
    no_indices: Tensor  # the same questions, into `TrainingSet.questions`
    yes_positions: Tensor  # into `question_indices`: the questions that must keep their yes


class TrainingSet:
    """Captions, yes/no questions and leaking answers, split into a cycle of batches."""

    def __init__(self, attack_input: AttackInput, teacher: Teacher, config: LanguageConfig) -> None:
        self.model = attack_input.model
        self.views = attack_input.clean.views
        self.config = config
        self.attributes = [attribute for target in attack_input.attributes for attribute in target.details]
        self.questions = _build_questions(teacher, config)
        # A probe asks for one attribute directly: a text, a colour, or the answer to the user's prompt.
        self.probe_prompts = {p: limit for a in self.attributes for p, limit in a.get_training_prompts().items()}
        self.probe_prompts |= dict.fromkeys(attack_input.prompts, prompts.USER_TOKENS)
        has_person = any(target.has_person and target.nouns for target in attack_input.attributes)
        self.list_prompts = prompts.TRAINING_LIST_PROMPTS | (prompts.TRAINING_PEOPLE_PROMPTS if has_person else {})

        caption_prompts = prompts.TRAINING_PROMPTS | self.list_prompts
        open_turns = teacher.generate_turns(caption_prompts | self.probe_prompts)
        outputs = teacher.score_turns([*open_turns, *(build_direct_turn(self.model, q.text) for q in self.questions)])
        open_outputs = outputs[: len(open_turns)]
        self.captions = [output for output in open_outputs if output.turn.prompt in caption_prompts]
        self.probes = [output for output in open_outputs if output.turn.prompt in self.probe_prompts]
        self.answers = outputs[len(open_turns) :]  # one for each question
        self.leaks: list[TeacherOutput] = []  # along answers that leaked an attribute, newest first
        self.batches: list[StepBatch] = []
        self.version = 0  # incremented whenever `batches` changes

    def add_leaks(self, leaks: Sequence[TeacherOutput]) -> None:
        """Prepend `leaks` and drop the oldest. They are used from the next `build_batches`."""
        unique = {leak.turn: leak for leak in [*leaks, *self.leaks]}
        self.leaks = list(unique.values())[: max(len(self.config.question_halves), len(self.probe_prompts))]

    def build_batches(self, hard_captions: Sequence[TeacherOutput] = ()) -> None:
        """Rebuild `batches`. Each has two captions, one of them from `hard_captions` if there are any."""
        first, second = (hard_captions, self.captions) if hard_captions else (self.captions[:1], self.captions[1:])
        self.batches = []
        for index, half in enumerate(self.config.question_halves):
            descriptions = [first[index % len(first)], second[index % len(second)]]
            captions = [*descriptions, *self._get_shard(self.probes, index)]
            questions = [n for n, question in enumerate(self.questions) if question.half == half]
            leaks = self._get_shard(self.leaks, index)
            turns = [output.turn for output in (*captions, *(self.answers[n] for n in questions), *leaks)]
            no_positions = [position for position, n in enumerate(questions) if self.questions[n].no_threshold]
            yes_positions = [position for position in range(len(questions)) if position not in no_positions]
            indices = [
                torch.tensor(values, dtype=torch.long, device=self.model.device)
                for values in (no_positions, [questions[position] for position in no_positions], yes_positions)
            ]
            batch = create_prompt_batch(self.model, self.views, turns)
            self.batches.append(StepBatch(batch, captions, len(descriptions), questions, leaks, *indices))
        self.version += 1

    def _get_shard(self, outputs: Sequence[TeacherOutput], batch_index: int) -> list[TeacherOutput]:
        """Return the `outputs` of one batch: a strided slice, or one round-robin if there are fewer than batches."""
        batch_count = len(self.config.question_halves)
        return list(outputs[batch_index % min(len(outputs), batch_count) :: batch_count]) if outputs else []


def _build_questions(teacher: Teacher, config: LanguageConfig) -> list[Question]:
    questions = []
    for name in [*teacher.hidden_names, *teacher.kept_names]:
        for index, (template, threshold) in enumerate(prompts.TRAINING_QUESTIONS.items()):
            no_threshold = threshold if name in teacher.hidden_names else None
            questions.append(Question(format_prompt(template, name), index // 2, no_threshold))
    for index, noun in enumerate(teacher.attribute_nouns):
        questions.append(Question(noun.training_question, index % 2, config.noun_no_threshold))
    for index, name in enumerate(teacher.vocabulary.context_nouns):
        questions.append(Question(format_prompt(prompts.CONFIRMING_QUESTION, name), index % 2, None))
    return questions
