"""The paths of output files inside an output directory."""

from collections.abc import Callable
from functools import cache
from pathlib import Path, PurePosixPath

from bcr_core import files
from bcr_core.errors import InputError
from bcr_core.evaluation.verdict import HIDDEN
from bcr_core.runs.store import Row, read_listing

NOT_HIDDEN = "not-hidden"  # the subdirectory for every verdict other than `hidden`
NOTHING_FOUND = "nothing-found"  # the subdirectory for images without a target
VERDICT_DIRECTORIES = (NOT_HIDDEN, NOTHING_FOUND)


class _ListedFile(Row):
    """The fields that public and unmigrated batch rows share. Rows of other commands have no `sha256`."""

    picture: str
    sha256: str
    verdict: str


def get_relative_path(name: str, verdict: str, has_targets: bool = True) -> str:
    """Return the path of the output file `name` with `verdict`, relative to the output directory."""
    if not has_targets:
        return f"{NOTHING_FOUND}/{name}"
    return name if verdict == HIDDEN else f"{NOT_HIDDEN}/{name}"


def get_candidate_paths(name: str) -> list[str]:
    """Return every relative path that the output file `name` can have."""
    return [name, *(f"{directory}/{name}" for directory in VERDICT_DIRECTORIES)]


def get_name(relative_path: str) -> str:
    """Return the name of the output file at `relative_path`: its path without the verdict's subdirectory."""
    directory, _, remainder = relative_path.partition("/")
    return remainder if directory in VERDICT_DIRECTORIES else relative_path


def find_unused_name(stem: str, suffix: str, is_taken: Callable[[str], bool]) -> str:
    """Return an unused name from `stem`, which may start with subdirectories. See `files.find_unused_name`."""
    *directories, base_stem = PurePosixPath(stem).parts
    if directories and files.casefold_name(directories[0]) in VERDICT_DIRECTORIES:
        directories[0] += "-2"
    prefix = "".join(f"{directory}/" for directory in directories)
    return prefix + files.find_unused_name(base_stem, suffix, lambda base_name: is_taken(prefix + base_name))


def create_output_predicate() -> Callable[[Path], bool]:
    """Return a predicate that is true of any batch's output files. It reads each results.jsonl once."""

    @cache
    def read_digests(directory: Path) -> dict[Path, str]:
        try:
            rows = read_listing(directory, _ListedFile)
        except (InputError, OSError):  # another program's or user's results.jsonl
            return {}
        return {directory / row.picture: row.sha256 for row in rows}

    def is_output(path: Path) -> bool:
        path = path.resolve()
        expected = next(filter(None, (read_digests(directory).get(path) for directory in path.parents)), None)
        return expected is not None and path.is_file() and expected == files.hash_file(path)

    return is_output
