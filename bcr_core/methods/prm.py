"""PRM: minimise the cosine similarity between the regions' perturbed and clean tokens in every block."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bcr_core.methods.attack_input import AttackInput
from bcr_core.methods.configs import PrmConfig
from bcr_core.methods.objective import ConcealingObjective
from bcr_core.methods.settings import Settings
from bcr_core.models.inference import tower


def compute_mean_cosine(tokens: Tensor, others: Tensor) -> Tensor:
    """Return the mean cosine similarity between corresponding rows of `tokens` and `others`, each [token, width]."""
    return F.cosine_similarity(tokens.float(), others.float(), dim=-1).mean()


class Prm(ConcealingObjective):
    def __init__(self, attack_input: AttackInput, settings: Settings) -> None:
        super().__init__(attack_input, settings)
        assert isinstance(settings.config, PrmConfig)
        self.random_start = settings.config.random_start
        self.roi_tokens = self.surrogate.get_token_indices(self.roi)
        with torch.no_grad():
            self.clean = self.extract_features(self.surrogate.clean_pixels)

    def extract_features(self, pixels: Tensor) -> list[Tensor]:
        """Return the regions' features [token, width] after each block, for `pixels` [view, 3, height, width]."""
        return [
            block.output.index_select(0, self.roi_tokens) for block in tower.run_blocks(self.model, self.views, pixels)
        ]

    def compute_losses(self, x: Tensor) -> dict[str, Tensor]:
        cosines = map(compute_mean_cosine, self.extract_features(self.surrogate.preprocess_image(x)), self.clean)
        return {"cosine": torch.stack(list(cosines)).sum()}
