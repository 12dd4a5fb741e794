"""PGD on the log-odds of yes, implemented with the plug-in interface."""

from collections.abc import Iterator

import torch
from torch import Tensor

from bcr_core.methods.white_box import WhiteBox


def run_pgd(
    image: object, x: Tensor, mask: Tensor, model: WhiteBox, eps: float, steps: int, step_size: float, seed: int
) -> Iterator[Tensor]:
    """Yield the iterate [3, height, width] after each sign step, from a random start within `step_size` of `x`."""
    low = (x - eps * mask).clamp(min=0)
    high = (x + eps * mask).clamp(max=1)
    noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(seed)).to(x) * 2 - 1
    x = (x + step_size * noise).clamp(low, high)
    for _ in range(steps):
        x.requires_grad_()
        (grad,) = torch.autograd.grad(model.yes_log_odds(x), x)
        x = (x.detach() - step_size * grad.sign()).clamp(low, high)
        yield x
