"""The registry of concealment methods. A new method is one module and one entry."""

import importlib
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from bcr_core.methods.configs import BcrConfig, BlurConfig, InpaintConfig, MethodConfig, PrmConfig, VipConfig
from bcr_core.methods.configs.bcr_plus import MODEL_REACH, WIDE_REACH
from bcr_core.transforms.plugins import Plugin, is_plugin


@dataclass(frozen=True)
class Method:
    label: str
    # The implementation's path under `bcr_core.methods`. With steps: (attack_input, settings) -> `Objective`, unless
    # `is_function`. Without steps: (image, regions, config) -> image.
    code: str
    steps: int = 0
    step_size: float = 0.0
    config: MethodConfig = MethodConfig()  # the defaults
    terms: tuple[str, ...] = ()  # the weights of its loss terms, which an ablation can set to 0
    whole_image: bool = False  # whether the published method perturbs every pixel
    uses_language_model: bool = False
    is_function: bool = False  # whether it uses the plug-in interface and implements its own update
    scales_steps: bool = False  # whether a run with fewer steps takes larger ones
    revision: int = 0  # of the algorithm; a changed number needs no new revision, since `config` is in a row's key

    def load_implementation(self) -> Any:
        """Import and return the callable that `code` names."""
        module, name = self.code.rsplit(".", 1)
        code = getattr(importlib.import_module(f"bcr_core.methods.{module}"), name)
        return partial(PLUGIN.load_implementation(), plugin=Plugin(name, code)) if self.is_function else code


METHODS = {
    "bcr-plus": Method(
        "BCR+",
        "bcr_plus.objective.BcrPlus",
        steps=120,
        step_size=0.014,
        config=MODEL_REACH,
        terms=(
            "anchor",
            "hidden_state",
            "caption_kl",
            "word_penalty",
            "invention_penalty",
            "answer_margin",
            "context_margin",
            "detail_penalty",
        ),
        uses_language_model=True,
        revision=6,
    ),
    "bcr": Method(
        "BCR",
        "bcr.Bcr",
        steps=100,
        step_size=0.015,
        config=BcrConfig(),
        terms=("tv", "pres", "dict", "stat"),
        scales_steps=True,
    ),
    "vip": Method(
        "VIP",
        "vip.Vip",
        steps=1000,
        step_size=2.7e-4,  # its authors' 1e-3, in units of CLIP's standard deviation
        config=VipConfig(),
        terms=("attention", "value"),
        whole_image=True,
        scales_steps=True,
        revision=1,
    ),
    "prm": Method(
        "PRM", "prm.Prm", steps=250, step_size=0.002, config=PrmConfig(), whole_image=True, scales_steps=True
    ),
    "pgd": Method(
        "PGD", "pgd.run_pgd", steps=20, step_size=2 / 255, uses_language_model=True, is_function=True, scales_steps=True
    ),
    "mask": Method("Mask", "baselines.mask_regions"),
    "blur": Method("Blur", "baselines.blur_regions", config=BlurConfig()),
    "inpaint": Method("Inpaint", "baselines.inpaint_regions", config=InpaintConfig()),
    "none": Method("None", "baselines.copy_image"),
}
DEFAULT_METHOD = "bcr-plus"
WIDE_BCR_PLUS = replace(METHODS["bcr-plus"], config=WIDE_REACH, steps=175, step_size=0.02)
PLUGIN = Method("your function", "function.FunctionAttack", steps=100, step_size=2 / 255)  # any FILE.py:FUNCTION


def find_method(name: str, reach: str) -> Method:
    """Return the registry entry for the method `name`. Only BCR+ has a separate entry for wide `reach`."""
    if is_plugin(name):
        return PLUGIN
    return WIDE_BCR_PLUS if (name, reach) == ("bcr-plus", "wide") else METHODS[name]
