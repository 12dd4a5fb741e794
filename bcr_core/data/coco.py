"""Read COCO annotation files."""

import json
import os
import re
from array import array
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from bcr_core.data.annotations import AnnotatedImage, Instance, SkippedInput, rotate_box
from bcr_core.data.paths import PathResolver, normalize_name
from bcr_core.errors import InputError
from bcr_core.images.masks import build_json_object
from bcr_core.text.names import parse_name

MAX_PROBED_NAMES = 5000  # file names tested in each candidate image directory
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio prepends it to each file name
MALFORMED_ERRORS = (KeyError, TypeError, ValueError, AttributeError, OverflowError)


def read_json_text(path: Path) -> str:
    """Return the text of a JSON file in UTF-8, UTF-16 or UTF-32."""
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not Unicode text; save it as UTF-8.") from error


def parse_json_file(path: Path, keep_segmentation: bool = False) -> Any:
    """Return the file as one JSON value, or None if it may be JSON Lines.

    Segmentations are most of a COCO file, so each is dropped or packed as soon as it is parsed.
    """
    text = read_json_text(path)
    is_json_file = path.suffix.lower() == ".json"
    try:
        return json.loads(text, object_pairs_hook=partial(_build_entry, keep_segmentation))
    except json.JSONDecodeError as error:
        if is_json_file and error.msg != "Extra data":
            raise InputError(f"{path} is not valid JSON ({error}); correct it or export it again.") from error
    except InputError as error:
        if is_json_file:
            raise InputError(f"{path} is ambiguous. {error}") from error
    return None


def _build_entry(keep_segmentation: bool, pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    entry = build_json_object(pairs)
    if not keep_segmentation:
        entry.pop("segmentation", None)
    elif isinstance(entry.get("segmentation"), list):
        # An array takes 4 bytes a number and a list 32. Other values remain, for `read_mask` to validate.
        with suppress(TypeError, OverflowError):
            entry["segmentation"] = [array("f", polygon) for polygon in entry["segmentation"]]
    return entry


def read_instances(path: Path, image_directory: Path | None = None) -> list[AnnotatedImage]:
    """Return the images of the instances file at `path` that exist on disk."""
    images, _ = read_annotations(parse_json_file(path), path, image_directory)
    existing_images = [image for image in images if image.path.is_file()]
    if not existing_images:
        raise InputError(f"None of the photos of {path} was found; pass their directory with --images.")
    return existing_images


def read_annotations(
    data: Any, path: Path, image_directory: Path | None
) -> tuple[list[AnnotatedImage], list[SkippedInput]]:
    """Return the images in `data`, the parsed instances file at `path`, and the annotations that cannot be used."""
    try:
        categories = {str(category["id"]): category["name"] for category in data["categories"]}
        images = _read_images(data["images"], path, image_directory)
        annotations = list(data["annotations"])
    except InputError:
        raise
    except MALFORMED_ERRORS as error:
        raise InputError(f"{path} is not a COCO instances file ({error!r}); pass one with boxes.") from error
    parse_category = cache(parse_name)  # on use: exporters add unused categories with names such as "0"
    skips = []
    for number, annotation in enumerate(annotations, 1):
        image = None
        try:
            image = images[str(annotation["image_id"])]
            category = categories[str(annotation["category_id"])]
            _add_instance(image, parse_category(category), annotation)
        except InputError:
            cause = f"its category {category!r} is not an object name; rename it."
        except MALFORMED_ERRORS as error:
            cause = f"it has no valid {'category_id, bbox or image size' if image else 'image_id'} ({error!r})."
        else:
            continue
        skips.append(SkippedInput(f"annotation {number}", cause, image.path if image else None))
    return list(images.values()), skips


def _read_images(entries: list[dict[str, Any]], path: Path, image_directory: Path | None) -> dict[str, AnnotatedImage]:
    """Return the images by the string form of their id."""
    names = [entry["file_name"].strip().replace("\\", "/") for entry in entries]
    image_paths = _resolve_image_paths(names, image_directory or _find_image_directory(path, names))
    images: dict[str, AnnotatedImage] = {}
    for entry, name, image_path in zip(entries, names, image_paths, strict=True):
        size = int(float(entry.get("width") or 0)), int(float(entry.get("height") or 0))
        image = images.setdefault(str(entry["id"]), AnnotatedImage(entry["id"], name, image_path, size))
        if image.path != image_path:
            raise InputError(f"{path} uses the image id {entry['id']} for {image.location} and {name}; renumber one.")
    return images


def _add_instance(image: AnnotatedImage, name: str, annotation: dict[str, Any]) -> None:
    if min(image.size) < 1:
        raise ValueError("the image has no width or height")
    if isinstance(annotation["bbox"], str):
        raise TypeError("bbox is a string")
    if annotation.get("rotation") or annotation.get("angle"):
        raise ValueError("the rotation has no known centre or unit")
    x, y, width, height = map(float, annotation["bbox"])
    attributes = annotation.get("attributes")
    degrees = float(attributes.get("rotation") or 0) if isinstance(attributes, dict) else 0
    if int(annotation.get("iscrowd") or 0):
        image.crowds.add(name)
    box = rotate_box((x, y, x + width, y + height), degrees)
    segmentation = None if degrees else annotation.get("segmentation") or None
    image.objects.setdefault(name, []).append(Instance(box, segmentation))


def _list_name_variants(name: str) -> list[str]:
    """Return `name`, then its base name without an annotation tool's directories, URL encoding and upload prefix."""
    base_name = re.split(r"/|\?d=", unquote(name))[-1]
    return list(dict.fromkeys([name, name.rpartition("/")[2], base_name, UPLOAD_PREFIX.sub("", base_name)]))


def _resolve_image_paths(names: list[str], directory: Path) -> list[Path]:
    """Return the first existing variant of each name. A file matched by base name must match only one name."""
    resolver = PathResolver()
    paths = {}
    for name in names:
        candidates = (resolver.resolve_path(directory / variant) for variant in _list_name_variants(name))
        paths[name] = next(filter(os.path.isfile, candidates), directory / name)
    name_counts = Counter(paths.values())
    for name, path in paths.items():
        if name_counts[path] > 1 and normalize_name(str(path)) != normalize_name(str(directory / name)):
            raise InputError(f"{path} matches the file_name {name!r} and another one; correct the paths.")
    return [paths[name] for name in names]


def _find_image_directory(path: Path, names: list[str]) -> Path:
    """Search images/, the layout of COCO's archives (../val2017 for instances_val2017.json) and `path`'s directory."""
    split = path.stem.rpartition("_")[2]
    parent = path.absolute().parent
    subdirectories = ("images", split, f"images/{split}", "")
    directories = [root / name for root in (parent, parent.parent) for name in subdirectories]
    exact_names = names[:MAX_PROBED_NAMES]
    for probes in (exact_names, [variant for name in exact_names for variant in _list_name_variants(name)]):
        for directory in filter(Path.is_dir, directories):
            if any(os.path.isfile(directory / name) for name in probes):
                return directory
    return parent
