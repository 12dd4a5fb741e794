"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bcr_core.methods.registry import METHODS

_WEIGHTS = [
    f"{method.label}: {', '.join(names)}" for method in METHODS.values() if (names := method.config.get_weight_names())
]

ImagePath = Annotated[Path, Argument(help="An image: JPEG, PNG, HEIC, WebP, AVIF, TIFF, BMP or GIF.", readable=False)]
Name = Annotated[str | None, Option("--object", help="What it is, for example 'dog'.")]
Model = Annotated[str | None, Option(help="An id from `bcr models`, a Hub id or a directory. Default: by hardware.")]
Eps = Annotated[str, Option(help="The maximum change of a pixel: 0.2 or 16/255.")]
Layers = Annotated[str | None, Option(help="BCR's blocks, from 1: 9-12, early, middle or late. Default: by model.")]
Steps = Annotated[int | None, Option(help="The step limit. Default: by method.")]
StepSize = Annotated[float | None, Option(help="Adam's step, with pixels from 0 to 1. Default: by method.")]
Seed = Annotated[int, Option(help="The random seed. The same seed on the same CPU gives the same result.")]
WholeImage = Annotated[bool, Option("--whole-image", help="Let BCR and BCR+ change pixels outside the boxes.")]
Weights = Annotated[
    list[str] | None,
    Option("--weight", help=f"NAME=NUMBER. Repeatable. {'. '.join(_WEIGHTS)}."),
]
Through = Annotated[
    str | None,
    Option(help="Optimise through a defence: jpeg:50, blur:1, resize:0.5, crop:0.8, noise:4 or FILE.py:FUNCTION."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing output files.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]
OutputDirectory = Annotated[Path, Option("--out", help="The output directory. Reuse it to resume a run.")]
Limit = Annotated[int | None, Option(min=1, help="The maximum number of cases.")]
Images = Annotated[Path | None, Option(help="The image directory, if it is not beside the annotations.")]
Detector = Annotated[str | None, Option(help="detr, owlv2 or grounding-dino. Default: by hardware.")]
Reach = Annotated[
    str, Option(help="wide: several models and transforms. model: fast and subtle, for one model in one view.")
]
Surrogates = Annotated[
    list[str] | None,
    Option("--surrogate", help="An encoder that wide reach optimises against. Repeatable. Default: by hardware."),
]
Judges = Annotated[
    list[str] | None,
    Option("--judge", help="Another judge: an id, any Hub id or directory, or MODEL=URL for an endpoint. Repeatable."),
]
Prompts = Annotated[
    list[str] | None, Option("--prompt", help="A question that must not reveal the regions' content. Repeatable.")
]
Cover = Annotated[bool, Option("--cover", help="Cover each target that the perturbation does not hide.")]
Masks = Annotated[bool, Option("--masks", help="For a COCO file: use its outlines instead of its boxes.")]
