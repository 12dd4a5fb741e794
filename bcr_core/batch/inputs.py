"""The cases of a batch: those of a case list, and one for each image and each target on the command line."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bcr_core import files
from bcr_core.batch.layout import create_output_predicate
from bcr_core.data.album import has_voc_files, list_album
from bcr_core.data.case import Case
from bcr_core.data.cases import CaseList, CaseSource, load_cases
from bcr_core.errors import InputError
from bcr_core.targets import Mark, MarkGroup

CASE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".txt")


def is_batch(source: object, out: str | Path | None) -> bool:
    """Return whether `source` is several paths, a directory or a case list, or `out` is a directory."""
    if not isinstance(source, str | Path):
        return isinstance(source, list | tuple)
    is_directory_output = out is not None and not Path(out).suffix
    return Path(source).is_dir() or Path(source).suffix.lower() in CASE_SUFFIXES or is_directory_output


def collect_cases(
    paths: Sequence[Path],
    groups: Sequence[MarkGroup],
    defaults: Mapping[str, Any],
    output_directory: Path | None,
    image_directory: Path | None = None,
    masks: bool = False,
) -> CaseList:
    """Return the cases of `paths`, with each of `groups` added to every image.

    `defaults` has the `action` and `cover_style` of listed cases that have none. See `CaseSource` for the rest.
    """
    if not paths:
        raise InputError("There is no photo; pass at least one path.")
    source = CaseSource(paths[0], image_directory, masks, create_output_predicate())
    is_case_file = len(paths) == 1 and not source.path.is_dir() and source.path.suffix.lower() in CASE_SUFFIXES
    is_voc = len(paths) == 1 and source.path.is_dir() and has_voc_files(source.path)
    if is_case_file or is_voc:
        if any(not group.is_search for group in groups):
            raise InputError("Cases carry their own objects and regions; give no --object, --box, --mask or --point.")
        case_list = load_cases(source)
        case_list.cases = [case.with_defaults(defaults) for case in case_list.cases]
        output_names: Mapping[Path, str | None] = dict.fromkeys(case_list.images)
        if groups:
            case_list.excluded.clear()
        if groups and is_voc:
            output_names = {**output_names, **list_album(paths, output_directory).images}
    else:
        if not groups:
            raise InputError("There is no target; pass --find NAME or --box, or a directory with VOC annotations.")
        if output_directory and any(files.is_same_file(path, output_directory) for path in paths):
            raise InputError(f"--out {output_directory} contains the original photos; pass a different directory.")
        album = list_album(paths, output_directory)
        if not album.images:
            raise InputError(f"There is no image in {', '.join(map(str, paths))}; check the path.")
        case_list, output_names = CaseList(source, [], album.skips, list(album.images)), album.images
    case_list.cases += [_build_case(path, name, group) for path, name in output_names.items() for group in groups]
    return case_list


def _build_case(path: Path, output_name: str | None, group: MarkGroup) -> Case:
    case = Case(str(path), path, group.name, tuple(map(_to_stored_mark, group.regions)), is_search=group.is_search)
    return replace(case, output_name=output_name, **group.options)


def _to_stored_mark(mark: Mark) -> Mark:
    """Return `mark` with a value that `Case.identity` can hash."""
    kind, value = mark
    if kind != "mask" or isinstance(value, list | dict):
        return mark
    if not isinstance(value, str | Path):
        raise InputError("A mask for several photos must be a file, polygons or RLE; save it and pass its path.")
    return kind, Path(value)
