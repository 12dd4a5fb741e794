"""The options of a benchmark. This module does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from bcr_core.errors import InputError
from bcr_core.experiments.bench.methods import BenchMethod
from bcr_core.models.backends.judges import JudgeSpec
from bcr_core.models.loading.catalogue import ModelSpec
from bcr_core.text.prompts import CAPTION_TOKENS
from bcr_core.transforms.defences import Defence

CHECKS = ("jpeg", "half", "crop", "tiling", "detector", "imagenet")
MAX_CAPTION_TOKENS = 1024


@dataclass(frozen=True)
class BenchOptions:
    """The model, methods, judges and checks of a benchmark."""

    spec: ModelSpec
    methods: Sequence[BenchMethod]
    base_method: str  # subtracted in the paired differences
    detector: str | None = None
    transfer: JudgeSpec | None = None
    judges: Sequence[JudgeSpec] = ()
    defences: Sequence[Defence] = ()
    seed_count: int = 1
    measure_speed: bool = False  # whether to time the published loop too
    checks: Sequence[str] = CHECKS
    caption_tokens: int = CAPTION_TOKENS


def parse_checks(raw_value: str | None) -> tuple[str, ...]:
    """Return the check names in a comma-separated `raw_value`: all of `CHECKS` for None, and none for "none"."""
    if raw_value is None:
        return CHECKS
    names = [name.strip() for name in raw_value.lower().split(",")]
    if names == ["none"]:
        return ()
    for name in names:
        if name not in CHECKS:
            raise InputError(f"Unknown check {name!r} in --checks; use none, or any of {', '.join(CHECKS)}.")
    return tuple(names)
