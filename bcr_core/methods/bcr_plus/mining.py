"""Hard-example mining: a failed validation raises loss weights and supplies training targets."""

from collections.abc import Sequence

from torch import Tensor

from bcr_core.methods.bcr_plus.language import LanguageLoss
from bcr_core.methods.bcr_plus.training_set import TrainingSet
from bcr_core.methods.bcr_plus.validation import CaptionCheck, ValidationResult
from bcr_core.methods.configs.bcr_plus import MiningConfig


def raise_failed_weights(result: ValidationResult, loss: LanguageLoss, config: MiningConfig) -> None:
    """Multiply the weight of each term of `loss` that failed by `weight_factor`, in place."""
    has_word_failure = any(check.is_leaked or check.is_nearly_leaked for check in result.captions)
    _raise_weights(loss.question_weights, result.failed_questions or False, config)
    _raise_weights(loss.detail_weight, bool(result.leaks), config)
    _raise_weights(loss.invention_weight, any(check.has_invention for check in result.captions), config)
    _raise_weights(loss.word_weight, has_word_failure, config)


def add_hard_examples(result: ValidationResult, training_set: TrainingSet, config: MiningConfig) -> None:
    """Make the teacher's outputs along the failed answers the targets of the next steps."""
    if not result.leaks and not result.captions:
        return
    leaking_captions = [check.teacher_output for check in result.captions if check.is_leaked]
    training_set.add_leaks([*result.leaks, *leaking_captions[: config.hard_caption_count]])
    hardest = sorted(result.captions, key=_rank_caption, reverse=True)[: config.hard_caption_count]
    training_set.build_batches([check.teacher_output for check in hardest])


def _rank_caption(check: CaptionCheck) -> tuple[float, ...]:
    return (
        check.is_leaked,
        check.omits_others,
        check.has_invention,
        check.is_nearly_leaked,
        check.teacher_output.surprise,
    )


def _raise_weights(weights: Tensor, has_failed: bool | Sequence[bool], config: MiningConfig) -> None:
    weights.mul_(config.weight_factor ** weights.new_tensor(has_failed)).clamp_(max=config.max_weight)
