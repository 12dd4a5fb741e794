"""The `model` argument of the plug-in interface: the target model, with gradients."""

from functools import cached_property

import torch
from torch import Tensor

from bcr_core.attack.defense_transform import DefenseTransform
from bcr_core.attack.perturbation import Perturbation
from bcr_core.attack.settings import LoopSettings
from bcr_core.attack.surrogate import Surrogate
from bcr_core.images.boxes import Box
from bcr_core.methods.attack_input import AttackInput
from bcr_core.models.inference import tower
from bcr_core.models.inference.generation import build_direct_turn
from bcr_core.models.inference.prompt_batch import create_prompt_batch
from bcr_core.text.prompts import CONFIRMING_QUESTION, format_prompt


class WhiteBox:
    """`x` is a version of the entire image, as floats [3, height, width] in [0, 1].

    It passes through the `--through` defence, if any, and the equivalent of the stock processor.
    """

    def __init__(self, attack_input: AttackInput, settings: LoopSettings) -> None:
        self.adapter = attack_input.model  # `adapter.hf_model` and `adapter.processor` are transformers objects
        self.latest_log_odds: Tensor | None = None  # for the progress display
        self._attack_input = attack_input
        self._settings = settings

    @cached_property
    def roi(self) -> Tensor:
        """A mask [view, token] that is True where the token's patch overlaps a region."""
        return self._surrogate.get_roi_mask(self._attack_input.regions).to(self.adapter.device)

    def encode(self, x: Tensor) -> Tensor:
        """Return the vision tower's tokens [view, token, width] at the block that the language model reads."""
        return self._compute_tokens(x).unflatten(0, self.roi.shape).float()

    def yes_log_odds(self, x: Tensor, question: str | None = None) -> Tensor:
        """Return the scalar log P(yes) - log P(no) for `question`.

        By default, return the maximum over one presence question per target, worded unlike those of the verdict.
        """
        default_questions = [
            format_prompt(CONFIRMING_QUESTION, attributes.label) for attributes in self._attack_input.attributes
        ]
        turns = [build_direct_turn(self.adapter, prompt) for prompt in ([question] if question else default_questions)]
        batch = create_prompt_batch(self.adapter, self._attack_input.clean.views, turns)
        logits = batch.compute_logits(self._surrogate.merge_view_tokens(self._compute_tokens(x)))
        log_odds = self.adapter.compute_yes_margin(torch.cat(logits)).max()
        self.latest_log_odds = log_odds.detach()
        return log_odds

    def _compute_tokens(self, x: Tensor) -> Tensor:
        """Return the tower's tokens [view * token, width] for `x`."""
        clean = self._surrogate.perturbation.clean
        if x.shape != clean.shape or not x.is_floating_point():
            raise ValueError(f"The model takes floats {list(clean.shape)}, not {x.dtype} {list(x.shape)}.")
        x = x.to(clean)
        defended = self._defence(x) if self._defence else x
        return tower.compute_output_tokens(
            self.adapter, self._attack_input.clean.views, self._surrogate.preprocess_image(defended)
        )

    @cached_property
    def _surrogate(self) -> Surrogate:
        image = self._attack_input.image
        perturbation = Perturbation(image, [Box(0, 0, *image.size)], 1.0, image.size, self.adapter.device)
        return Surrogate(self.adapter, self._attack_input.clean, perturbation)

    @cached_property
    def _defence(self) -> DefenseTransform | None:
        defence = self._settings.through
        return DefenseTransform(defence, self._surrogate.perturbation, self._settings.seed) if defence else None
