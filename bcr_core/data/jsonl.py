"""Read and write cases as JSON Lines."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from bcr_core.data.annotations import SkippedInput
from bcr_core.data.case import Case
from bcr_core.data.paths import PathResolver
from bcr_core.errors import InputError
from bcr_core.images.boxes import to_region_list
from bcr_core.images.io import SUFFIXES
from bcr_core.images.masks import build_json_object
from bcr_core.targets import OPTION_CHOICES, Mark, parse_option, parse_single_name
from bcr_core.text.prompts import parse_prompts

PLURALS = {"box": "boxes", "mask": "masks", "point": "points"}
KEYS = ("image", "object", *PLURALS, *PLURALS.values(), *OPTION_CHOICES, "prompt", "output", "nothing_found")


def parse_cases(text: str, mask_directory: Path, image_directory: Path) -> tuple[list[Case], list[SkippedInput]]:
    """Return the cases in JSON Lines or one JSON array, and the entries that cannot be used."""
    resolver = PathResolver()
    cases = []
    skips = []
    for location, raw_entry in _iterate_entries(text):
        image_path = None
        try:
            entry = _normalize_entry(raw_entry)
            image_path = resolver.resolve_path(_parse_path(entry["image"], image_directory))
            cases.append(_build_case(location, entry, image_path, mask_directory))
        except InputError as error:
            skips.append(SkippedInput(location, str(error), image_path))
    return cases, skips


def serialise_case(case: Case, directory: Path | None = None) -> str:
    """Return the JSON line for `case`, with paths relative to `directory`; unchanged if it is None."""

    def serialise_value(value: Any) -> Any:
        if not isinstance(value, Path):
            return value
        return os.path.relpath(value.resolve(), directory.resolve()) if directory else str(value)

    entry = {"image": serialise_value(case.image)}
    entry |= {"output": case.output_name} if case.output_name else {}
    entry |= {"nothing_found": True} if case.is_empty else {"object": case.object, **case.options}
    entry |= {"prompt": case.prompts} if case.prompts else {}
    for kind, value in case.marks:
        entry.setdefault(PLURALS[kind], []).append(serialise_value(value))
    return json.dumps(entry) + "\n"


def _iterate_entries(text: str) -> Iterator[tuple[str, Any]]:
    """Yield (location, entry) pairs. The entry of a line that cannot be parsed is an `InputError`."""
    document = _parse_json(text)
    if isinstance(document, list):
        for number, entry in enumerate(document, 1):
            yield f"entry {number}", entry
    elif isinstance(document, dict):
        yield "line 1", document
    else:
        for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
            if line.strip():
                yield f"line {number}", _parse_json(line)


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=build_json_object)
    except json.JSONDecodeError as error:
        return InputError(f"It is not valid JSON ({error.msg}, at column {error.colno}); correct it.")
    except InputError as error:
        return error


def _normalize_entry(entry: Any) -> dict[str, Any]:
    """Return `entry` with its known keys in lower case. Raise `InputError` unless it has an "image"."""
    if isinstance(entry, InputError):
        raise entry
    pairs = entry.items() if isinstance(entry, dict) else ()
    entry = build_json_object([(_normalize_key(key), value) for key, value in pairs])
    if not isinstance(entry.get("image"), str) or not entry["image"].strip():
        raise InputError('It is not a JSON object with an "image"; set that key to the image path.')
    return entry


def _normalize_key(key: str) -> str:
    return key.strip().lower() if key.strip().lower() in KEYS else key


def _build_case(location: str, entry: dict[str, Any], image_path: Path, mask_directory: Path) -> Case:
    unknown_keys = [key for key in entry if key not in KEYS]
    if unknown_keys:
        raise InputError(f"It has the unknown key {json.dumps(unknown_keys[0])}; use only {', '.join(KEYS)}.")
    masks = [_parse_path(mask, mask_directory) if isinstance(mask, str) else mask for mask in _list_masks(entry)]
    marks: list[Mark] = [("box", box) for key in ("box", "boxes") for box in to_region_list(entry.get(key))]
    marks += [("mask", mask) for mask in masks]
    marks += [("point", point) for key in ("point", "points") for point in to_region_list(entry.get(key))]
    name = parse_single_name(entry.get("object"))
    if not marks and (name or entry.get("nothing_found") is not True):
        raise InputError('It has no region; set "boxes", "mask" or "point".')
    raw_prompts = entry.get("prompt")
    prompts = [] if raw_prompts is None else raw_prompts if isinstance(raw_prompts, list) else [raw_prompts]
    return Case(
        location,
        image_path,
        name,
        tuple(marks),
        prompts=tuple(parse_prompts(prompts)),
        output_name=None if entry.get("output") is None else _parse_output_name(entry["output"]),
        **{kind: parse_option(kind, entry[kind]) for kind in OPTION_CHOICES if entry.get(kind) is not None},
    )


def _parse_output_name(raw_name: Any) -> str:
    """Return the relative POSIX path in `raw_name`, without an image suffix. It cannot leave the output directory."""
    path = PureWindowsPath(raw_name if isinstance(raw_name, str) and raw_name.isprintable() else "")
    if path.anchor or not path.name or ".." in path.parts:
        raise InputError(f'Its "output" is {raw_name!r}; use a path inside --out, such as "day1/beach".')
    return (path.with_suffix("") if path.suffix.lower() in SUFFIXES else path).as_posix()


def _list_masks(entry: dict[str, Any]) -> list[Any]:
    """Return the values of "mask" and "masks". A list under "mask" is one mask, made of polygons."""
    mask = entry.get("mask")
    masks = entry.get("masks") or []
    if not isinstance(masks, list):
        masks = [masks]
    return masks if mask is None else [mask, *masks]


def _parse_path(raw_path: str, directory: Path) -> Path:
    if any(character < " " for character in raw_path.strip()):
        raise InputError(f"The path {raw_path!r} has a control character; in JSON, write a backslash as \\\\ or /.")
    return directory / raw_path.strip().replace("\\", "/")
