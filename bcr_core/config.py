"""The base class of hyperparameter configs."""

from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class FrozenConfig(BaseModel):
    """The base of every group of hyperparameters."""

    model_config = ConfigDict(frozen=True, populate_by_name=True, allow_inf_nan=False)

    def get_numbers(self) -> dict[str, float]:
        """Return every numeric field by name; a nested config's names are dotted, as in "schedule.averaging"."""
        numbers: dict[str, float] = {}
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if isinstance(value, FrozenConfig):
                numbers |= {f"{name}.{key}": number for key, number in value.get_numbers().items()}
            elif isinstance(value, int | float):
                numbers[field.alias or name] = value
        return numbers

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """Return a validated copy with `values` set by dotted name. Names that this config lacks are ignored."""
        fields = self.model_dump(by_alias=True)
        numbers = self.get_numbers()
        for name, value in values.items():
            if name in numbers or name in fields:
                *parents, key = name.split(".")
                reduce(getitem, parents, fields)[key] = value
        return self.model_validate(fields)
