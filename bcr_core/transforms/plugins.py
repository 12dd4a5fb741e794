"""Plug-ins: user functions from image to image, given as FILE.py:FUNCTION. Importing this does not import torch."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bcr_core import files
from bcr_core.errors import InputError, is_out_of_memory
from bcr_core.images.io import load_image


class PluginError(Exception):
    """A plug-in raised an exception or returned an invalid image. The original exception is the cause."""


def is_plugin(raw_value: str) -> bool:
    """Return whether `raw_value` has the form FILE.py:FUNCTION."""
    return raw_value.rpartition(":")[0].endswith(".py")


@dataclass(frozen=True)
class Plugin:
    """A loaded plug-in function."""

    name: str
    function: Callable[..., Any]
    identity: str = ""  # a hash of the source file and the function name

    @staticmethod
    def from_string(raw_value: str) -> "Plugin":
        """Return the plug-in for FILE.py:FUNCTION. The file is executed again only if its contents have changed."""
        file, _, name = raw_value.rpartition(":")
        path = Path(file).expanduser()
        try:
            source = path.read_bytes()
            function = getattr(_load_module(path.absolute(), source), name)
        except Exception as error:
            raise InputError(f"Cannot load {raw_value} ({error!r}); write FILE.py:FUNCTION.") from error
        if not callable(function):
            raise InputError(f"{raw_value} is not a function; write FILE.py:FUNCTION.")
        return Plugin(name, function, files.hash_values(source, name))

    @property
    def parameters(self) -> list[str]:
        """The function's parameter names after the first, which receives the image."""
        return list(inspect.signature(self.function).parameters)[1:]

    def generate_outputs(self, image: Image.Image, **arguments: Any) -> Iterator[Any]:
        """Call the function on a copy of `image`, and yield its return value or, for a generator, all its items."""
        try:
            output = self.function(image.copy(), **arguments)
            yield from output if isinstance(output, Generator) else [output]
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise
            raise PluginError(
                f"{self.name} raised {error!r}{self._format_location(error)}; fix that and run it again."
            ) from error

    def transform_image(self, image: Image.Image) -> Image.Image:
        """Return the function's last output for `image`, as a PIL image."""
        *_, last_output = None, *self.generate_outputs(image)
        return self.to_image(last_output)

    def to_image(self, output: Any) -> Image.Image:
        """Return `output` as a PIL image. It may also be uint8 [height, width, 3] or floats [3, height, width]."""
        try:
            if hasattr(output, "detach"):
                output = _to_uint8(output)
            return load_image(output if isinstance(output, Image.Image) else Image.fromarray(np.asarray(output)))
        except Exception as error:
            raise PluginError(
                f"{self.name} returned an invalid image ({error}); "
                "return a PIL image, or a tensor [3, height, width] in [0, 1]."
            ) from error

    def _format_location(self, error: BaseException) -> str:
        """Return the innermost line of the plug-in's file in the traceback of `error`, as a message fragment."""
        file = getattr(getattr(self.function, "__code__", None), "co_filename", None)
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        return f" on line {lines[-1]} of {Path(str(file)).name}" if lines else ""


@lru_cache(maxsize=32)
def _load_module(path: Path, source: bytes) -> Any:
    spec = importlib.util.spec_from_file_location(f"plugin_{path.stem}", path)
    assert spec
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    # Compiled here, because Python's bytecode cache misses an edit made within a second of the last.
    exec(compile(source, path, "exec"), vars(module))
    return module


def _to_uint8(tensor: Any) -> np.ndarray:
    """Return a float `tensor` [3, height, width] as uint8 [height, width, 3]; an integer one keeps its layout."""
    tensor = tensor.detach().cpu()
    if not tensor.is_floating_point():
        return tensor.numpy()
    planes = tensor.float().numpy()
    if planes.ndim == 4 and len(planes) == 1:
        planes = planes[0]
    if planes.ndim != 3 or len(planes) != 3:
        raise ValueError(f"its shape is {list(tensor.shape)}")
    if not np.isfinite(planes).all() or planes.max() > 2:
        raise ValueError("its values are not numbers from 0 to 1")
    return (planes.transpose(1, 2, 0).clip(0, 1) * 255).round().astype(np.uint8)
