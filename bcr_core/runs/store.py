"""The row store of a run directory: one JSON file per finished row, named by a hash of its inputs.

A killed run therefore loses only the row in progress, and changed settings never match existing rows.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from filelock import FileLock
from pydantic import BaseModel, ConfigDict, ValidationError

from bcr_core import files
from bcr_core.errors import InputError

LISTING = "results.jsonl"
REPORT_NAMES = (
    LISTING,
    "summary.json",
    "report.html",
    "cases.jsonl",
    "results.csv",
    "tables.csv",
    "tables.md",
    "tables.tex",
    "chart.svg",
)


class Row(BaseModel):
    """Base class of stored rows. Subclasses declare the fields that they read; undeclared keys are preserved."""

    model_config = ConfigDict(extra="allow")

    format: int = files.FORMAT_VERSION
    picture: str | None = None  # image path, relative to `Store.image_directory`
    sha256: str | None = None  # digest of the image, set if another writer could replace the file


class FailedRow(Row):
    """A task that raised an error. It is listed in results.jsonl, and retried when the run resumes."""

    verdict: str = "failed"
    case: str
    method: str | None = None  # set if a case has several tasks
    error: str

    def __str__(self) -> str:
        label = f"{self.case} ({self.method})" if self.method else self.case
        return f"{label}: {self.error}"


R = TypeVar("R", bound=Row)


class Store:
    """The rows of the command `kind` in `directory`. Nothing is created on disk before the first write."""

    def __init__(self, directory: Path, kind: str, image_directory: Path | None = None) -> None:
        self.directory = directory
        self.image_directory = image_directory or directory  # the base of each row's `picture`
        self.rows_directory = directory / "rows" / kind
        self.lock = FileLock(self.rows_directory / ".lock")

    @staticmethod
    def open_for_writing(directory: Path, kind: str) -> "Store":
        """Return the store. Raise `InputError` if `directory` is not writable or has another command's reports."""
        store = Store(directory, kind)
        files.check_output_path(store.rows_directory / "row.json", overwrite=True)
        existing_names = [name for name in REPORT_NAMES if (directory / name).exists()]
        if existing_names and not store.rows_directory.is_dir():
            raise build_conflict_error(directory, existing_names[0])
        return store

    def get_row(self, key: str, row_type: type[R]) -> R | None:
        """Return the row stored under `key`, or None if it or its image is missing or invalid."""
        row = _read_row(self.rows_directory / f"{key}.json", row_type)
        return row if row and self.has_image(row) else None

    def has_image(self, row: Row) -> bool:
        """Return whether the image of `row` exists and matches its digest; True if `row` has no image."""
        if row.picture is None:
            return True
        path = self.image_directory / row.picture
        return path.is_file() and (row.sha256 is None or row.sha256 == files.hash_file(path))

    def list_rows(self, row_type: type[R]) -> Iterator[R]:
        """Yield the valid rows of `row_type` that satisfy `has_image`, oldest first."""
        return (row for row in self.read_rows(row_type) if self.has_image(row))

    def read_rows(self, row_type: type[R]) -> Iterator[R]:
        """Yield every valid row of `row_type`, oldest first, whether or not its image exists."""
        for path in sorted(self.rows_directory.glob("*.json"), key=lambda path: path.stat().st_mtime_ns):
            if row := _read_row(path, row_type):
                yield row

    def put_row(self, key: str, row: Row) -> None:
        """Store `row` under `key`."""
        files.write_json(self.rows_directory / f"{key}.json", row.model_dump(mode="json"))

    def discard_row(self, key: str) -> None:
        """Delete the row stored under `key`, so that it is recomputed."""
        (self.rows_directory / f"{key}.json").unlink(missing_ok=True)

    def append_to_listing(self, row: Row) -> None:
        """Append `row` to results.jsonl."""
        with self.lock:
            append_to_listing(self.directory, row)

    def write_listing(self, rows: Iterable[Row]) -> None:
        """Replace results.jsonl with `rows`."""
        with self.lock:
            write_listing(self.directory, rows)


def build_conflict_error(directory: Path, name: str) -> InputError:
    """Return the error for an output `directory` that contains another command's file `name`."""
    return InputError(f"Output directory {directory} contains {name} from another command; pass a different --out.")


def append_to_listing(directory: Path, row: Row) -> None:
    """Append `row` to the results.jsonl of `directory`."""
    with (directory / LISTING).open("a", encoding="utf-8") as listing:
        listing.write(_serialise_row(row))


def write_listing(directory: Path, rows: Iterable[Row]) -> None:
    """Replace the results.jsonl of `directory` with `rows`."""
    files.write_atomically(directory / LISTING, map(_serialise_row, rows))


def read_listing(directory: Path, row_type: type[R]) -> list[R]:
    """Return the rows of `row_type` in the results.jsonl of `directory`; empty if the file does not exist."""
    path = directory / LISTING
    if not path.is_file():
        return []
    rows = []
    for line in path.read_bytes().splitlines():
        try:
            record = json.loads(line)
        except ValueError:  # a line truncated by a killed process
            continue
        rows.append(_validate_row(record, row_type, path))
    return [row for row in rows if row]


def _read_row(path: Path, row_type: type[R]) -> R | None:
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return _validate_row(record, row_type, path)


def _validate_row(record: object, row_type: type[R], path: Path) -> R | None:
    if isinstance(record, dict) and "format" in record:
        files.check_format(record["format"], path)
    try:
        return row_type.model_validate(record)
    except ValidationError:
        return None


def _serialise_row(row: Row) -> str:
    return json.dumps(row.model_dump(mode="json")) + "\n"
