"""The step limit for slow methods in a comparison, on a machine without a large GPU."""

import torch

from bcr_core.attack.surrogate import get_region_token_mask
from bcr_core.methods.attack_input import AttackInput
from bcr_core.methods.settings import Settings
from bcr_core.models.loading import hardware

SLOW_METHODS = ("bcr", "vip", "prm")
SLOW_METHOD_SECONDS = 55  # per method
CORE_FLOPS = {"bf16": 160e9, "fp32": 75e9}
SMALL_GPU_FLOPS = 3e12


def limit_steps(attack_input: AttackInput, settings: Settings) -> Settings:
    """Return `settings` with `steps` capped to about `SLOW_METHOD_SECONDS` of compute on this machine."""
    if settings.method not in SLOW_METHODS or hardware.has_large_gpu():
        return settings
    return settings.model_copy(update={"steps": min(settings.steps, _estimate_max_steps(attack_input, settings))})


def _estimate_max_steps(attack_input: AttackInput, settings: Settings) -> int:
    """Return the step count that fits `SLOW_METHOD_SECONDS`. It uses FLOPs, not timing, to stay deterministic."""
    view_count, token_count, width = attack_input.clean.tokens.shape
    if not settings.whole_image:
        view_count = int(get_region_token_mask(attack_input.clean.views, attack_input.regions).any(1).sum())
    config = settings.config.model_dump()
    block_count = attack_input.model.spec.depth
    if settings.method == "bcr":
        block_count = max(config["layers"])
    elif settings.method == "vip":
        block_count = config["blocks"] * 1.5  # its attention maps are not fused
    flops_per_step = view_count * block_count * (48 * token_count * width**2 + 14 * token_count**2 * width)
    cpu_flops = CORE_FLOPS[hardware.get_precision()] * torch.get_num_threads() ** 0.8
    flops = SMALL_GPU_FLOPS if hardware.is_on_gpu() else cpu_flops
    return max(2, int(SLOW_METHOD_SECONDS * flops / flops_per_step))
