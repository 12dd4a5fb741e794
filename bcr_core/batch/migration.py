"""The migration of an output directory of version 0.1.0 or 0.2.0, which holds its full rows."""

import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from bcr_core.batch.layout import get_candidate_paths, get_relative_path
from bcr_core.batch.rows import BatchRow
from bcr_core.batch.store import KIND, BatchStore
from bcr_core.runs.store import LISTING, Store

ARCHIVE = "migrated"  # the subdirectory of the private directory that keeps the original files


def needs_migration(output_directory: Path) -> bool:
    """Return whether `output_directory` contains full rows."""
    return Store(output_directory, KIND).rows_directory.is_dir()


def migrate_output_directory(store: BatchStore) -> None:
    """Move the full rows to the private directory, and remove target names from file names.

    The original rows are deleted last, so an interrupted migration is repeated by the next run.
    """
    output_directory = store.output_directory
    old_store = Store(output_directory, KIND)
    old_rows = list(old_store.read_rows(BatchRow))
    archive = store.private_directory / ARCHIVE / uuid.uuid4().hex
    shutil.copytree(old_store.rows_directory, archive / "rows")
    shutil.copytree(
        old_store.rows_directory, store.rows_directory, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*")
    )
    if (output_directory / LISTING).is_file():
        shutil.copy2(output_directory / LISTING, archive)
    for path in output_directory.glob(f".{'[0-9a-f]' * 32}.partial"):  # an interrupted write of results.jsonl
        shutil.move(path, archive)

    # A file that was edited matches no row's digest, but its name can still contain a target's name.
    rows = {row.picture: row for row in old_rows} | {row.picture: row for row in old_store.list_rows(BatchRow)}
    existing_rows = [
        row
        for path, row in rows.items()
        if path in get_candidate_paths(row.name) and (output_directory / path).is_file()
    ]
    for row in existing_rows:
        stem = Path(row.image).stem
        if row.picture != get_relative_path(stem + Path(row.picture).suffix, row.verdict):
            store.move_output(row, stem)

    store.write_listing(store.get_current_rows().values())
    shutil.rmtree(old_store.rows_directory)
    with suppress(OSError):  # rows/ also contains other files
        old_store.rows_directory.parent.rmdir()


def archive_output(store: BatchStore, row: BatchRow) -> None:
    """Copy the file of a migrated `row` to the private directory, before it is replaced."""
    destination = store.private_directory / ARCHIVE / row.sha256 / row.name
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(store.output_directory / row.picture, destination)
