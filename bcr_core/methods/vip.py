"""VIP: minimise the attention to the regions' tokens, and the norm of their values, in the first blocks."""

from itertools import islice

import torch
from torch import Tensor

from bcr_core.methods.attack_input import AttackInput
from bcr_core.methods.configs import VipConfig
from bcr_core.methods.objective import ConcealingObjective
from bcr_core.methods.settings import Settings
from bcr_core.models.inference import tower


def compute_attention_loss(weights: Tensor, roi: Tensor) -> Tensor:
    """Return the mean of the attention `weights` [head, query, key] over heads, queries and the keys `roi`."""
    return weights.mean((0, 1), dtype=torch.float32).index_select(0, roi).mean()


def compute_value_loss(values: Tensor, roi: Tensor) -> Tensor:
    """Return the mean L2 norm of the rows `roi` of `values` [token, head, head size]."""
    return values.index_select(0, roi).flatten(1).float().norm(dim=-1).mean()


class Vip(ConcealingObjective):
    def __init__(self, attack_input: AttackInput, settings: Settings) -> None:
        super().__init__(attack_input, settings)
        assert isinstance(settings.config, VipConfig)
        self.blocks = settings.config.blocks
        self.weights = settings.config.weights
        self.roi_tokens = self.surrogate.get_token_indices(self.roi)
        self.roi_by_view = {
            view: self.surrogate.get_token_indices(roi) for view, roi in enumerate(self.roi) if roi.any()
        }

    def compute_losses(self, x: Tensor) -> dict[str, Tensor]:
        losses: dict[str, list[Tensor]] = {"attention": [], "value": []}
        for block in islice(tower.run_blocks(self.model, self.views, self.surrogate.preprocess_image(x)), self.blocks):
            queries = block.q.chunk(len(self.roi))
            keys = block.k.chunk(len(self.roi))
            mask = self.model.get_attention_mask(block.number, self.views)
            for view, roi in self.roi_by_view.items():
                attention = tower.compute_attention_weights(queries[view], keys[view], mask)
                losses["attention"].append(compute_attention_loss(attention, roi))
            losses["value"].append(compute_value_loss(block.v, self.roi_tokens))
        means = {name: torch.stack(terms).mean() for name, terms in losses.items()}
        return {name: self.weights[name] * mean for name, mean in means.items() if self.weights[name]}
