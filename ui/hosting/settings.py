"""Server settings from environment variables, and the validation of tasks against their limits."""

import os
from dataclasses import dataclass

from bcr_core.errors import InputError
from bcr_core.images.io import MAX_BYTES, MAX_PIXELS
from bcr_core.methods.ghost.settings import find_mapper
from bcr_core.methods.settings import MAX_STEPS
from bcr_core.models.loading import hardware
from bcr_core.models.loading.catalogue import CATALOGUE, SMALLEST_MODEL, ModelSpec, find_model

from ..queue.tasks import TaskSpec, get_max_steps, list_task_models, will_fit_mapper

LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
TRUE_VALUES = ("1", "t", "true", "yes", "on")
FALSE_VALUES = ("0", "f", "false", "no", "off")
HOSTED_MAX_STEPS = 300


@dataclass(frozen=True)
class HostingSettings:
    """The server's settings; docs/hosting.md describes each."""

    hosted: bool  # clients are untrusted
    zero_gpu: bool
    models: dict[str, ModelSpec]
    max_steps: int
    max_pixels: int
    max_bytes: int
    ttl_minutes: float
    login: tuple[str, str] | None

    @property
    def default_model(self) -> ModelSpec:
        """The first model in `models` that fits in memory, or the first model if none does."""
        offered_models = list(self.models.values())
        return next((spec for spec in offered_models if not hardware.check_memory(spec)), offered_models[0])

    @property
    def upload_notice(self) -> str:
        """The privacy notice displayed under the upload button."""
        if not self.hosted:
            return "Photos stay on this machine."
        duration = f"{self.ttl_minutes:g} minutes"
        return f"Your photo is sent to this server. It and its results are deleted {duration} after you leave."

    def get_model(self, name: object) -> ModelSpec:
        """Return `models[name]`. Any other Hub ID, directory or endpoint raises `InputError`."""
        if not isinstance(name, str) or name not in self.models:
            raise InputError(f"The model {name!r} is not offered here; use one of {', '.join(self.models)}.")
        return self.models[name]

    def validate_task(self, task: TaskSpec) -> None:
        """Raise `InputError` if `task` exceeds the model, step or mapper limits."""
        for spec in list_task_models(task):
            if reason := hardware.check_memory(self.get_model(spec.id)):
                raise InputError(f"{spec.id} {reason}; use a smaller model.")
        if get_max_steps(task) > self.max_steps:
            raise InputError(f"{get_max_steps(task)} steps exceed BCR_MAX_STEPS; use at most {self.max_steps}.")
        if self.hosted and will_fit_mapper(task):
            raise InputError("GHOST requires a mapper, which only the server's owner can fit; use the method Cue.")

    def is_task_allowed(self, task: TaskSpec) -> bool:
        """Return whether `validate_task` accepts `task`."""
        try:
            self.validate_task(task)
        except InputError:
            return False
        return True


def is_zero_gpu() -> bool:
    """Return whether the process runs on a ZeroGPU Space, which provides the `spaces` package."""
    return _read_flag("SPACES_ZERO_GPU", default=False)


def read_hosting_settings(host: str) -> HostingSettings:
    """Return the settings from the environment, for a server bound to `host`."""
    zero_gpu = is_zero_gpu()
    hosted = _read_flag("BCR_HOSTED", default=zero_gpu or "SPACE_ID" in os.environ or host not in LOOPBACK_HOSTS)
    hosting = HostingSettings(
        hosted=hosted,
        zero_gpu=zero_gpu,
        models={spec.id: spec for spec in _read_models(zero_gpu)},
        max_steps=int(_read_number("BCR_MAX_STEPS", HOSTED_MAX_STEPS if hosted else MAX_STEPS, minimum=1)),
        max_pixels=int(min(MAX_PIXELS, _read_number("BCR_MAX_MEGAPIXELS", MAX_PIXELS / 1e6) * 1e6)),
        max_bytes=int(min(MAX_BYTES, _read_number("BCR_MAX_MEGABYTES", MAX_BYTES / 1e6) * 1e6)),
        ttl_minutes=_read_number("BCR_KEEP_MINUTES", 60 if hosted else 24 * 60),
        login=_read_login(),
    )
    try:
        find_mapper(hosting.default_model)
    except InputError as error:
        raise InputError(f"BCR_MAPPER: {error}") from error
    return hosting


def _read_variable(name: str) -> str:
    """Return the stripped value of the environment variable `name`; empty if it is unset."""
    return os.environ.get(name, "").strip()


def _read_models(zero_gpu: bool) -> list[ModelSpec]:
    names = [name.strip() for name in _read_variable("BCR_MODELS").split(",") if name.strip()]
    default_names = [SMALLEST_MODEL, "smolvlm-500m-single"] if zero_gpu else list(CATALOGUE)
    return [find_model(name) for name in names or [find_model(None).id, *default_names]]


def _read_login() -> tuple[str, str] | None:
    if not _read_variable("BCR_LOGIN"):
        return None
    user, _, password = os.environ["BCR_LOGIN"].partition(":")
    if not (user and password):
        raise InputError("BCR_LOGIN is malformed; expected USER:PASSWORD.")
    return user, password


def _read_flag(name: str, default: bool) -> bool:
    raw_value = _read_variable(name).lower()
    if raw_value and raw_value not in (*TRUE_VALUES, *FALSE_VALUES):
        raise InputError(f"{name} is {raw_value!r}; expected 1 or 0.")
    return raw_value in TRUE_VALUES if raw_value else default


def _read_number(name: str, default: float, minimum: float = 0.01) -> float:
    error = InputError(f"{name} is {_read_variable(name)!r}; expected a number of at least {minimum}.")
    try:
        number = float(_read_variable(name) or default)
    except ValueError:
        raise error from None
    if not minimum <= number < 1e9:
        raise error
    return number
