"""The methods of a benchmark: built-in methods, plug-in functions and directories of output images."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from PIL import Image

from bcr_core import files
from bcr_core.attack.settings import compute_step_size, eps_to_levels
from bcr_core.data.case import Case
from bcr_core.errors import InputError
from bcr_core.images.io import load_image
from bcr_core.methods.registry import METHODS
from bcr_core.methods.settings import MethodOptions, Settings, parse_method, parse_settings
from bcr_core.models.loading.catalogue import ModelSpec
from bcr_core.transforms.plugins import Plugin, is_plugin


@dataclass
class BenchMethod:
    """A built-in method with its settings."""

    name: str  # row label in the tables
    settings: Settings

    @property
    def uses_seed(self) -> bool:
        """Whether the output image depends on the seed."""
        return bool(self.settings.steps)

    def with_seed(self, seed: int) -> Self:
        """Return a copy with `seed` in its settings."""
        return replace(self, settings=self.settings.model_copy(update={"seed": seed}))

    def get_identity(self, case: Case) -> Any:
        """Return the inputs of the output image, other than `case` and the model."""
        if self.settings.steps:
            return self.settings.identity
        return self.settings.method, METHODS[self.settings.method].revision

    @property
    def constraints(self) -> dict[str, str]:
        """The method's row in the table of constraints; `allowed` in summary.json."""
        settings = self.settings
        constraints = {
            "region": "whole image" if settings.whole_image else "boxes",
            "budget": f"{eps_to_levels(settings.eps)}/255" if settings.steps else "none",
            "step limit": str(settings.steps),
            "step size": f"{compute_step_size(settings):.3g}" if settings.steps else "",
            "language model": "yes" if METHODS[settings.method].uses_language_model else "no",
        }
        if settings.full_steps and math.isfinite(settings.seconds) and not METHODS[settings.method].is_function:
            constraints["step size"] += ", or larger to fit the time limit"
        if settings.steps and math.isfinite(settings.seconds):
            constraints["time limit"] = f"{settings.seconds:g} s"
        if settings.through:
            constraints["through"] = settings.through
        return constraints


@dataclass
class ExternalMethod(BenchMethod):
    """A third-party method. Its images are not clipped to eps; the report gives the eps that they use."""

    @property
    def constraints(self) -> dict[str, str]:
        return dict.fromkeys(("region", "budget", "step limit", "language model"), "not known")


@dataclass
class FunctionMethod(ExternalMethod):
    """A plug-in, given as FILE.py:FUNCTION."""

    plugin: Plugin

    @property
    def uses_seed(self) -> bool:
        return "seed" in self.plugin.parameters

    def get_identity(self, case: Case) -> Any:
        return self.settings.identity

    @property
    def constraints(self) -> dict[str, str]:
        through = self.settings.through if "model" in self.plugin.parameters else None
        return super().constraints | ({"through": through} if through else {})


@dataclass
class DirectoryMethod(ExternalMethod):
    """A directory with one output image per case, given as NAME=DIRECTORY."""

    directory: Path
    image_paths: dict[str, Path] = field(default_factory=dict)  # by `Case.location`; set by `match_images`

    def get_identity(self, case: Case) -> Any:
        if case.location not in self.image_paths:
            raise InputError(f"{self.directory} has no image for {case.image.name}; add one.")
        return files.hash_file(self.image_paths[case.location])

    def load_output(self, case: Case) -> Image.Image:
        """Return the decoded output image of `case`."""
        return load_image(self.image_paths[case.location])


def parse_methods(raw_value: str, spec: ModelSpec, options: MethodOptions) -> list[BenchMethod]:
    """Return the methods in the comma-separated `raw_value`, each configured with `options`."""
    entries = list(dict.fromkeys(entry.strip() for entry in raw_value.split(",") if entry.strip()))
    methods = [_parse_method(entry, spec, options) for entry in entries]
    name_counts = Counter(method.name for method in methods)
    for entry, method in zip(entries, methods, strict=True):
        if name_counts[method.name] > 1 and "@" in entry and not isinstance(method, ExternalMethod):
            method.name = f"{method.name}@{method.settings.steps}"
    if not methods or len({method.name for method in methods}) < len(methods):
        raise InputError(f"--methods {raw_value!r} is empty or repeats a name; list each method once.")
    return methods


def select_base_method(raw_value: str | None, names: Sequence[str]) -> str:
    """Return the name of the base method of the paired differences. `raw_value` is `--against`."""
    if raw_value is None:
        return next((name for name in ("bcr-plus", "bcr") if name in names), names[0])
    for spelling in (raw_value.strip(), raw_value.strip().lower().replace("+", "-plus")):
        if spelling in names:
            return spelling
    raise InputError(f"--against {raw_value!r} is not among the methods; use one of {', '.join(names)}.")


def _parse_method(entry: str, spec: ModelSpec, options: MethodOptions) -> BenchMethod:
    if is_plugin(entry):
        plugin = Plugin.from_string(entry)
        return FunctionMethod(plugin.name, parse_settings(spec, entry, options, allow_plugin=True), plugin)
    if "=" in entry:
        name, _, directory = (part.strip() for part in entry.partition("="))
        if not name or not directory or not Path(directory).expanduser().is_dir():
            raise InputError(f"{entry} is not an existing directory; use NAME=DIRECTORY, with one image per case.")
        settings = parse_settings(spec, "none", options).model_copy(update={"method": name})
        return DirectoryMethod(name, settings, Path(directory).expanduser())
    raw_name, separator, raw_steps = (part.strip() for part in entry.partition("@"))
    name = parse_method(raw_name)
    if separator:
        if not raw_steps.isdecimal():
            raise InputError(f"{entry} has the step limit {raw_steps!r}; use an integer, such as {name}@20.")
        options = replace(options, steps=int(raw_steps))
    return BenchMethod(name, parse_settings(spec, name, options))
