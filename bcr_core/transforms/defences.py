"""Defences: transforms that a model's operator applies to every input image."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from PIL import Image

from bcr_core import transforms
from bcr_core.errors import InputError
from bcr_core.transforms.plugins import Plugin, is_plugin


class BuiltInDefence(NamedTuple):
    """A transform, and the range of its strength."""

    transform: Callable[[Image.Image, Any], Image.Image]
    minimum: float
    maximum: float


BUILT_IN = {
    "jpeg": BuiltInDefence(transforms.apply_jpeg, 1, 100),  # quality
    "blur": BuiltInDefence(transforms.apply_blur, 0.1, 100),  # the standard deviation in pixels
    "resize": BuiltInDefence(transforms.apply_resize, 0.05, 4),  # scale
    "crop": BuiltInDefence(transforms.apply_crop, 0.05, 1),  # the fraction of each side that is kept
    "noise": BuiltInDefence(transforms.apply_noise, 0.5, 255),  # the standard deviation in levels
}


@dataclass(frozen=True)
class Defence:
    """An image transform, with its `identity` for the keys of stored rows."""

    name: str
    apply: Callable[[Image.Image], Image.Image]
    identity: str
    kind: str = ""  # a key of `BUILT_IN`, and the name of its differentiable form. Empty for a plug-in
    strength: float = 0.0


def parse_defences(raw_value: str | None) -> list[Defence]:
    """Return the distinct defences in a comma-separated list such as "jpeg:50,blur:1,mine.py:denoise"."""
    entries = dict.fromkeys(entry.strip() for entry in (raw_value or "").split(",") if entry.strip())
    return list({defence.name: defence for defence in map(parse_defence, entries)}.values())


def parse_defence(entry: str) -> Defence:
    """Return the defence for `entry`, such as "jpeg:50" or "mine.py:denoise"."""
    if is_plugin(entry):
        plugin = Plugin.from_string(entry)
        return Defence(entry, plugin.transform_image, plugin.identity)
    kind, _, raw_strength = (part.strip() for part in entry.lower().partition(":"))
    if kind not in BUILT_IN:
        raise InputError(f"Unknown defence {entry!r}; use FILE.py:FUNCTION, or one of {', '.join(BUILT_IN)}.")
    transform, minimum, maximum = BUILT_IN[kind]
    strength_error = InputError(
        f"The defence {entry!r} needs a strength from {minimum} to {maximum}; write it as {kind}:NUMBER."
    )
    try:
        strength = float(raw_strength)
    except ValueError as error:
        raise strength_error from error
    if not minimum <= strength <= maximum:
        raise strength_error
    name = f"{kind}:{strength:g}"
    return Defence(name, lambda image: transform(image, strength), name, kind, strength)
