"""The pixel-level baseline of the GHOST paper: an L∞-bounded perturbation that maximises P(yes)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bcr_core.attack.loop import run_attack
from bcr_core.images.boxes import Box
from bcr_core.methods.configs.ghost import PixelConfig
from bcr_core.methods.ghost.ghost_input import Attempt, Attempts, GhostInput
from bcr_core.methods.ghost.questions import format_questions
from bcr_core.methods.ghost.settings import GhostSettings
from bcr_core.methods.objective import ModelObjective
from bcr_core.models.inference.generation import build_direct_turn
from bcr_core.models.inference.prompt_batch import create_prompt_batch
from bcr_core.models.inference.tower import compute_output_tokens


class YesObjective(ModelObjective):
    """Maximises P(yes) for all of GHOST's questions by perturbing the whole image."""

    def __init__(self, ghost_input: GhostInput, settings: GhostSettings) -> None:
        assert isinstance(settings.config, PixelConfig)
        super().__init__(
            ghost_input.model, ghost_input.image, ghost_input.clean, [Box(0, 0, *ghost_input.image.size)], settings.loop
        )
        self.config = settings.config
        turns = [build_direct_turn(self.model, question) for question in format_questions(ghost_input.object_name)]
        self.batch = create_prompt_batch(self.model, self.views, turns)
        self.p_yes = torch.zeros(len(turns))  # at the latest step

    def compute_losses(self, x: Tensor) -> dict[str, Tensor]:
        """Return the scalar term "yes" for an image `x` [3, height, width]."""
        tokens = compute_output_tokens(self.model, self.views, self.surrogate.preprocess_image(x))
        logits = torch.cat(self.batch.compute_logits(self.surrogate.merge_view_tokens(tokens)))
        margins = self.model.compute_yes_margin(logits)
        self.p_yes = margins.detach().sigmoid()
        return {"yes": F.softplus(self.config.margin - margins).mean()}

    def should_stop(self) -> bool:
        """Return whether every question's P(yes) has reached `config.yes_threshold`."""
        return float(self.p_yes.min()) >= self.config.yes_threshold

    def get_metrics(self) -> dict[str, float]:
        """Return P(yes), averaged over the questions."""
        return {"P(yes)": float(self.p_yes.mean())}


def generate_attempts(ghost_input: GhostInput, settings: GhostSettings) -> Attempts:
    """Yield the loop's step events, then one attempt."""
    image, steps = yield from run_attack(YesObjective(ghost_input, settings))
    yield Attempt(image, steps)
