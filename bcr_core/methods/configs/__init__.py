"""Each method's hyperparameters. Every number here can be set with `--weight NAME=X`."""

from typing import Annotated

from pydantic import Field

from bcr_core.config import FrozenConfig

Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class MethodConfig(FrozenConfig):
    """The base class of method configs, and the config of a method without hyperparameters."""

    @classmethod
    def get_weight_names(cls) -> list[str]:
        """Return the names of the top-level numeric fields."""
        return [field.alias or name for name, field in cls.model_fields.items() if field.annotation in (float, int)]

    @property
    def weights(self) -> dict[str, float]:
        """The values of the fields in `get_weight_names`, by name."""
        values = self.model_dump(by_alias=True)
        return {name: values[name] for name in self.get_weight_names()}


class BcrConfig(MethodConfig):
    """The defaults are the paper's (its section 7.3)."""

    layers: tuple[int, ...] = ()
    stat: Weight = 1.0
    dictionary: Weight = Field(default=1.0, alias="dict")
    pres: Weight = 1.0
    tv: Weight = 1e-3
    tau: float = Field(default=0.07, gt=0, allow_inf_nan=False)
    normalise: Weight = 0.0  # 1: L2-normalise each token's features
    cosine: Weight = 0.0  # 1: equation 3 uses cosine similarity instead of the dot product


class VipConfig(MethodConfig):
    attention: Weight = 1.0  # of the attention paid to the regions' tokens
    value: Weight = 0.0  # of the norm of their value vectors
    blocks: int = Field(default=2, ge=1)  # how many of the first blocks the loss covers


class PrmConfig(MethodConfig):
    # The amplitude of the initial uniform noise, as a fraction of ε. The gradient is zero at the clean image.
    random_start: float = Field(default=0.1, gt=0, le=1)


class BlurConfig(MethodConfig):
    sigma_divisor: float = Field(
        default=10.0, ge=1
    )  # a region's longer side divided by the Gaussian's standard deviation


class InpaintConfig(MethodConfig):
    max_side: int = Field(default=256, ge=8)  # of the downscaled copy that is inpainted, in pixels
    radius: int = Field(default=3, ge=1, le=100)  # of Telea's neighbourhood, in pixels of that copy
