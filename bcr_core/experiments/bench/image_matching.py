"""Matches the files of a NAME=DIRECTORY method to cases."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from bcr_core import files
from bcr_core.batch.layout import NOT_HIDDEN
from bcr_core.data.case import Case
from bcr_core.errors import InputError
from bcr_core.experiments.bench.rows import BenchRow
from bcr_core.images.io import SUFFIXES
from bcr_core.images.regions import get_bounding_box
from bcr_core.runs.store import Store, read_listing


def match_images(directory: Path, cases: Sequence[Case]) -> dict[str, Path]:
    """Return the output image in `directory` of each case that has one, by `Case.location`.

    A benchmark run's pictures/ is matched through its rows, and any other directory by file name.
    Raise `InputError` unless the match is one to one.
    """
    store = _find_run_store(directory)
    candidates = _match_by_row(directory, store, cases) if store else _match_by_name(directory, cases)
    owners: dict[Path, str] = {}
    for location, paths in candidates.items():
        if len(paths) > 1:
            remedy = "rerun the command whose images you mean" if store else "keep one"
            raise InputError(f"{paths[0]} and {paths[1]} both match {location}; {remedy}.")
        if paths and owners.setdefault(paths[0], location) != location:
            raise InputError(f"{paths[0]} matches both {owners[paths[0]]} and {location}; give each case its own file.")
    return {location: path for path, location in owners.items()}


def _match_by_name(directory: Path, cases: Sequence[Case]) -> dict[str, list[Path]]:
    """Return each case's files named STEM, or STEM-OBJECT if several cases have that stem."""
    paths_by_stem = defaultdict(list)
    for path in sorted([*directory.glob("*"), *(directory / NOT_HIDDEN).glob("*")]):
        if path.suffix.lower() in SUFFIXES:
            paths_by_stem[path.stem].append(path)
    case_counts = Counter(case.image.stem for case in cases)
    candidates = {}
    for case in cases:
        stem = case.image.stem
        if case_counts[stem] > 1:
            stem = f"{stem}-{files.slugify_text(case.object or '')}"
            if paths_by_stem[case.image.stem] and not paths_by_stem[stem]:
                raise InputError(
                    f"{paths_by_stem[case.image.stem][0]} matches more than one case; "
                    f"give each case its own file, such as {stem}.png for {case.location}."
                )
        candidates[case.location] = paths_by_stem[stem]
    return candidates


def _find_run_store(directory: Path) -> Store | None:
    """Return the store of the run whose pictures/ or pictures/METHOD/ is `directory`, if there is one."""
    for path in (directory.resolve(), directory.resolve().parent):
        store = Store(path.parent, "bench")
        if path.name == "pictures" and store.rows_directory.is_dir():
            return store
    return None


def _match_by_row(directory: Path, store: Store, cases: Sequence[Case]) -> dict[str, list[Path]]:
    """Return each case's images under `directory`, according to the rows of `store`."""
    rows = [
        row for row in store.list_rows(BenchRow) if (store.directory / row.picture).is_relative_to(directory.resolve())
    ]
    method_names = sorted({Path(row.picture).parent.name for row in rows})
    if len(method_names) > 1:
        raise InputError(f"{directory} contains several methods; pass one, such as {directory / method_names[0]}.")
    listed_paths = {row.picture for row in read_listing(store.directory, BenchRow)}
    listed_rows = [row for row in rows if row.picture in listed_paths]
    rows_by_image_name = defaultdict(list)
    for row in listed_rows or rows:  # unlisted rows may be from earlier commands with other settings
        rows_by_image_name[Path(row.image).name].append(row)
    return {
        case.location: [
            store.directory / row.picture for row in _select_rows(case, rows_by_image_name[case.image.name])
        ]
        for case in cases
    }


def _select_rows(case: Case, rows: Sequence[BenchRow]) -> list[BenchRow]:
    """Return the `rows` with the target of `case`. Prefer its own image path, then the lowest seed."""
    if not rows:
        return []
    try:
        _, target = case.load_inputs()
    except InputError:  # the runner skips an invalid case
        return []
    boxes = set(map(get_bounding_box, target.regions))
    matches = [
        row
        for row in rows
        if target.name in (None, row.object) and (boxes <= set(row.boxes) if target.points else boxes == set(row.boxes))
    ]

    def get_rank(row: BenchRow) -> tuple[bool, int]:
        return not files.is_same_file(Path(row.image), case.image), row.seed

    best_rank = min(map(get_rank, matches), default=None)
    return [row for row in matches if get_rank(row) == best_rank]
