"""Parsing and validation of a run's options, before any model is loaded."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from pydantic import SerializeAsAny, ValidationError

from bcr_core.attack.settings import LoopSettings
from bcr_core.errors import InputError
from bcr_core.methods.configs import MethodConfig
from bcr_core.methods.configs.bcr_plus import MODEL_REACH, WIDE_REACH
from bcr_core.methods.registry import DEFAULT_METHOD, METHODS, WIDE_BCR_PLUS, Method, find_method
from bcr_core.models.encoders import find_encoder
from bcr_core.models.loading.catalogue import ModelSpec
from bcr_core.transforms.defences import parse_defence
from bcr_core.transforms.plugins import Plugin, is_plugin

DEFAULT_EPS = 0.2
DEFAULT_REACH = "wide"
MAX_STEPS = 10_000
# BCR's blocks for the families where the paper's late ones are not optimal: see docs/paper-methods.md.
DEFAULT_LAYERS = {"idefics3": "middle", "smolvlm": "middle"}
WEIGHT_NAMES = [name for method in METHODS.values() for name in method.config.get_weight_names()]
# The method of each number that --weight can set: the loss weights, and nested hyperparameters by dotted name.
NUMBER_OWNERS = {
    name: method
    for method, entry in [*METHODS.items(), ("bcr-plus", WIDE_BCR_PLUS)]
    for name in entry.config.get_numbers()
}
OTHER_REACH_NAMES = {
    "model": {"ssim", *WIDE_REACH.get_numbers().keys() - MODEL_REACH.get_numbers().keys()},
    "wide": MODEL_REACH.get_numbers().keys() - WIDE_REACH.get_numbers().keys(),
}

Reach = Literal["wide", "model"]
Weights = Mapping[str, float] | Iterable[str]  # a mapping, or strings such as "tv=0"


class Settings(LoopSettings):
    whole_image: bool = False
    reach: Reach = "wide"  # selects the judges, and BCR+'s surrogates
    config: SerializeAsAny[MethodConfig] = MethodConfig()

    @property
    def identity(self) -> dict[str, Any]:
        """All inputs that determine the output image, other than the case and the model."""
        revision = Plugin.from_string(self.method).identity if is_plugin(self.method) else METHODS[self.method].revision
        defence = self.through and parse_defence(self.through).identity
        return {**self.model_dump(by_alias=True), "revision": revision, "through": defence}

    def with_weight(self, name: str, value: float) -> "Settings":
        """Return a copy with the config's weight `name` set to `value`."""
        return self.model_copy(update={"config": _validate_config(METHODS[self.method], self.config, {name: value})})


@dataclass(frozen=True, kw_only=True)
class MethodOptions:
    """The user's raw options. They may be meant for several methods; each method takes those that apply to it."""

    eps: float | str = DEFAULT_EPS
    layers: str | Iterable[int] | None = None
    steps: int | None = None
    step_size: float | None = None
    seed: int = 0
    whole_image: bool = False
    weights: Weights | None = None
    reach: str = DEFAULT_REACH
    surrogates: Iterable[str] | None = None
    through: str | None = None
    seconds: float | None = None


DEFAULT_OPTIONS = MethodOptions()


def parse_settings(
    spec: ModelSpec,
    method: str = DEFAULT_METHOD,
    options: MethodOptions = DEFAULT_OPTIONS,
    *,
    allow_plugin: bool = False,
) -> Settings:
    """Return the validated settings of `method` on the model `spec`.

    A FILE.py:FUNCTION runs code, so neither `allow_plugin` nor `options.through` may come from a client of the page.
    """
    if allow_plugin and is_plugin(str(method)):
        name = str(method)
        Plugin.from_string(name)
    else:
        name = parse_method(method)
    reach = parse_reach(options.reach)
    entry = find_method(name, reach)
    steps, step_size, seconds = options.steps, options.step_size, options.seconds
    if steps is not None:
        steps = parse_integer(steps, "The number of steps", 1, MAX_STEPS)
    if step_size is not None and not 0 < step_size <= 1:
        raise InputError(f"The step size {step_size} is out of range; use a number above 0 and up to 1.")
    if seconds is not None and not seconds > 0:
        raise InputError(f"The time limit {seconds} is out of range; use a number of seconds above 0.")
    values = {
        "layers": parse_layers(options.layers, spec),
        "surrogates": parse_surrogates(options.surrogates, reach),
        **parse_weights(options.weights or {}),
    }
    for key in values:
        if key in OTHER_REACH_NAMES[reach]:
            raise InputError(f"The weight {key} has no effect with --reach {reach}; omit one of them.")
    if "blocks" in values:
        parse_integer(values["blocks"], "VIP's number of blocks", 1, spec.depth)
    return Settings(
        method=name,
        eps=parse_eps(options.eps),
        steps=(steps or entry.steps) if entry.steps else 0,
        step_size=step_size or entry.step_size,
        seed=parse_seed(options.seed),
        seconds=seconds or math.inf,
        full_steps=entry.steps if entry.scales_steps and not step_size else 0,
        through=_parse_through(options.through, name, entry),
        whole_image=bool(entry.steps) and (bool(options.whole_image) or entry.whole_image),
        reach=reach,
        config=_validate_config(entry, entry.config, values),
    )


def _parse_through(raw_value: str | None, method: str, entry: Method) -> str | None:
    """Return the canonical name of the defence `raw_value`; None if it is absent or the method takes no steps."""
    if raw_value is None:
        return None
    defence = parse_defence(raw_value.strip())
    if defence.kind == "crop" and entry.steps and not (entry.is_function or is_plugin(method)):
        raise InputError(
            f"{method}'s loss depends on the region's token positions, which a crop changes; "
            "use --through crop with pgd or your own function."
        )
    return defence.name if entry.steps else None


def check_through_applies(through: str | None, runs: Iterable[Settings]) -> None:
    """Raise `InputError` if `through` is set and none of `runs` uses it."""
    if through is not None and not any(settings.through for settings in runs):
        raise InputError("--through has no effect on a method that takes no steps; omit it.")


def parse_reach(raw_value: str) -> Reach:
    """Return `raw_value` as "wide" or "model", ignoring case and surrounding whitespace."""
    reach = str(raw_value).strip().lower()
    if reach not in ("wide", "model"):
        raise InputError(f"Unknown reach {raw_value!r}; use wide or model.")
    return "wide" if reach == "wide" else "model"


def parse_surrogates(raw_value: Iterable[str] | None, reach: Reach) -> tuple[str, ...]:
    """Return the distinct encoder ids for the names in `raw_value`."""
    names = [raw_value] if isinstance(raw_value, str) else list(raw_value or ())
    if names and reach == "model":
        raise InputError("--surrogate has no effect with --reach model; omit one of them.")
    return tuple(dict.fromkeys(find_encoder(name).id for name in names))


def parse_method(raw_value: str) -> str:
    """Return the registry key for `raw_value`, such as "bcr-plus" for "BCR+"."""
    name = str(raw_value).strip().lower().replace("+", "-plus").replace("_", "-")
    if name not in METHODS:
        raise InputError(f"Unknown method {raw_value!r}; use one of {', '.join(METHODS)}.")
    return name


def parse_integer(value: Any, description: str, minimum: int, maximum: int) -> int:
    """Return `value` as an integer in [`minimum`, `maximum`]. `description` names it in the error message."""
    if not isinstance(value, Real) or not minimum <= float(value) <= maximum or value % 1:
        raise InputError(f"{description} is {value!r}; use a whole number from {minimum} to {maximum}.")
    return int(float(value))


def parse_seed(seed: Any) -> int:
    """Return `seed` as an integer in the range that both torch and NumPy accept."""
    return parse_integer(seed, "The seed", 0, 2**32 - 1)


def parse_eps(raw_value: float | str) -> float:
    """Return ε as a fraction of the pixel range, from a value such as 0.2, "0,2" or "16/255"."""
    numerator, slash, denominator = str(raw_value).replace(",", ".").partition("/")
    try:
        eps = float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError) as error:
        raise InputError(f"ε {raw_value!r} is not a number; write it as 0.2 or 16/255.") from error
    if 1 < eps <= 255 and not slash:
        raise InputError(f"ε {eps:g} is over 1, the whole range of a pixel; did you mean {eps:g}/255?")
    if not 1 / 255 - 1e-9 <= eps <= 1:
        raise InputError(f"ε {raw_value} is out of range; use a number from 1/255 to 1, such as 0.2 or 16/255.")
    return eps


def parse_layers(raw_value: str | Iterable[int] | None, spec: ModelSpec) -> tuple[int, ...]:
    """Return sorted 1-based layer numbers from a preset ("late"), a range ("9-12"), a list ("9, 11") or integers."""
    if isinstance(raw_value, Iterable) and not isinstance(raw_value, str):
        raw_value = ",".join(map(str, raw_value))
    text = (
        DEFAULT_LAYERS.get(spec.family, "late")
        if raw_value is None
        else re.sub(r"\s*[-–]\s*", "-", str(raw_value).strip().lower())
    )
    if text in spec.presets:
        return spec.presets[text]
    layers: set[int] = set()
    for part in re.split(r"[,\s]+", text):
        match = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part)
        bounds = sorted(int(bound) for bound in match.groups() if bound) if match else [0]
        if bounds[0] < 1 or bounds[-1] > spec.depth:
            raise InputError(
                f"The layers {raw_value!r} do not fit {spec.id}; use numbers from 1 to {spec.depth}, "
                "such as 1-4, or early, middle or late."
            )
        layers.update(range(bounds[0], bounds[-1] + 1))
    return tuple(sorted(layers))


def parse_weights(raw_value: Weights) -> dict[str, float]:
    """Return the weights in `raw_value` by name. A name may belong to any method."""
    pairs = raw_value.items() if isinstance(raw_value, Mapping) else [text.partition("=")[::2] for text in raw_value]
    weights = {}
    for name, value in pairs:
        if name.strip() not in NUMBER_OWNERS:
            raise InputError(f"Unknown weight {name!r}; use one of {', '.join(WEIGHT_NAMES)}.")
        try:
            weights[name.strip()] = float(value)
        except (TypeError, ValueError) as error:
            raise InputError(f"The weight {name} is {value!r}; write it as {name}=NUMBER.") from error
    return weights


def check_weights_apply(weights: Weights | None, runs: Iterable[Settings]) -> None:
    """Raise `InputError` for a name in `weights` that no config in `runs` has."""
    known = {name for settings in runs for name in settings.config.get_numbers()}
    for name in parse_weights(weights or {}).keys() - known:
        owner = NUMBER_OWNERS[name]
        raise InputError(f"The weight {name} belongs to the method {owner}; choose that method, or omit it.")


def _validate_config(method: Method, config: MethodConfig, values: Mapping[str, Any]) -> MethodConfig:
    try:
        config = config.with_values(values)
    except ValidationError as error:
        detail = error.errors()[0]
        name = ".".join(map(str, detail["loc"]))
        raise InputError(f"The weight {name} is {detail['input']!r}; {detail['msg'].lower()}.") from error
    if method.terms and not any(config.weights[term] for term in method.terms):
        raise InputError(f"The weights {', '.join(method.terms)} are all 0; at least one must be positive.")
    return config
