"""A batch's output directory: how files are named, and which may be replaced."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from bcr_core import files
from bcr_core.batch.layout import find_unused_name, get_candidate_paths
from bcr_core.batch.migration import archive_output, migrate_output_directory, needs_migration
from bcr_core.batch.private_directory import open_private_directory, read_batch_id
from bcr_core.batch.rows import BatchRow, PublicRow
from bcr_core.batch.store import BatchStore
from bcr_core.errors import InputError
from bcr_core.evaluation.verdict import HIDDEN, PARTLY
from bcr_core.images.output import FORMAT_SUFFIXES
from bcr_core.runs.store import LISTING, read_listing

RowPredicate = Callable[[BatchRow], bool]


def open_store(output_directory: Path) -> BatchStore:
    """Return the store of `output_directory`, migrated if needed. Refuses a results.jsonl of another command."""
    listing = output_directory / LISTING
    files.check_output_path(listing, overwrite=True)
    is_batch = read_batch_id(output_directory) or needs_migration(output_directory)
    if listing.exists() and not is_batch and not read_listing(output_directory, PublicRow):
        raise InputError(f"{output_directory} holds a {LISTING} that this command did not write; pass another --out.")
    store = BatchStore(output_directory, open_private_directory(output_directory))
    with store.lock:
        if needs_migration(output_directory):
            migrate_output_directory(store)
    return store


class OutputDirectory:
    """Hidden files are outside the `layout.VERDICT_DIRECTORIES`. A name exists under only one verdict."""

    def __init__(self, store: BatchStore, source_paths: Iterable[Path], overwrite: bool) -> None:
        self.path = store.output_directory
        self.store = store
        self.overwrite = overwrite
        self.previous_rows = store.get_current_rows()
        self._public_rows = {row.picture: row for row in read_listing(self.path, PublicRow) if store.has_image(row)}
        self._paths_by_base_name = defaultdict(list)
        for path in self._public_rows | self.previous_rows:
            self._paths_by_base_name[Path(path).name].append(path)
        self._rows_by_source_name = defaultdict(list)
        self._rows_by_source_id = defaultdict(list)
        for row in self.previous_rows.values():
            self._rows_by_source_name[Path(row.image).name].append(row)
            self._rows_by_source_id[files.get_file_id(Path(row.image))].append(row)
        self._rows_by_source_id.pop(None, None)
        source_paths = [*source_paths, *(Path(row.image) for row in self.previous_rows.values())]
        self._source_ids = {files.get_file_id(path) for path in source_paths if not self.is_output(path)} - {None}
        self._taken_names = {files.casefold_name(row.name) for row in self.previous_rows.values()}
        self._assigned_names: set[str] = set()

    def is_output(self, path: Path) -> bool:
        """Return whether `path` is an output file of a previous run in this directory."""
        path = path.resolve()
        return any(files.is_same_file(self.path / output, path) for output in self._paths_by_base_name[path.name])

    def find_previous_rows(self, source_path: Path) -> list[BatchRow]:
        """Return the rows of the source image, matched by file or, if it was moved, by name and digest."""
        if rows := self._rows_by_source_id.get(files.get_file_id(source_path)):
            return rows
        rows = self._rows_by_source_name[source_path.name]
        if not rows or not os.access(source_path, os.R_OK) or not source_path.is_file():
            return []
        sha256 = files.hash_file(source_path)
        return [row for row in rows if row.image_sha256 in (sha256, None)]

    def find_orphaned_rows(self, source_path: Path) -> list[BatchRow]:
        """Return a row without cases for each hidden file named after `source_path` whose full row was lost."""
        base_names = [files.fit_name(source_path.stem, suffix) for suffix in FORMAT_SUFFIXES.values()]
        rows = [self._public_rows.get(path) for name in base_names for path in self._paths_by_base_name[name]]
        return [
            BatchRow(**row.model_dump(), image=str(source_path.absolute()), case_hashes=[])
            for row in rows
            if row and row.verdict == HIDDEN and row.picture not in self.previous_rows
        ]

    def assign_name(self, source_path: Path, stem: str, suffix: str) -> str:
        """Reserve and return the output name of a source image: its previous name, or an unused one from `stem`."""
        previous_names = (row.name for row in self.find_previous_rows(source_path) if row.name.endswith(suffix))
        name = next((name for name in previous_names if files.casefold_name(name) not in self._assigned_names), None)
        name = name or find_unused_name(
            stem, suffix, lambda candidate: files.casefold_name(candidate) in self._taken_names
        )
        self._taken_names.add(files.casefold_name(name))
        self._assigned_names.add(files.casefold_name(name))
        return name

    def demote_output(self, row: BatchRow) -> BatchRow | None:
        """Move the hidden file of `row` to not-hidden/ and return its new row; None if the file is already gone."""
        with self.store.lock:
            if not self.store.has_image(row):
                return None
            summary = "This file is from an earlier run, and may show a target that has been marked since."
            demoted_row = row.model_copy(update={"verdict": PARTLY, "summary": summary})
            demoted_row = self.store.move_output(demoted_row, row.name.removesuffix(Path(row.name).suffix))
        self.previous_rows.pop(row.picture, None)
        self.previous_rows[demoted_row.picture] = demoted_row
        return demoted_row

    def check_name(self, name: str, is_outdated: RowPredicate) -> None:
        """Raise `InputError` if writing `name` would replace a source or, without `overwrite`, a current file."""
        for path in get_candidate_paths(name):
            if files.get_file_id(self.path / path) in self._source_ids:
                raise InputError(f"A result would replace the source {self.path / path}; pass a different --out.")
        for path in get_candidate_paths(name):
            if path in self._public_rows and path not in self.previous_rows and not self.overwrite:
                self._check_orphaned_output(self.path / path)
            files.check_output_path(self.path / path, self._is_replaceable(path, is_outdated))

    def _check_orphaned_output(self, path: Path) -> None:
        if path.exists():
            raise InputError(
                f"{path} already exists, and its resume state is missing from {self.store.private_directory}; "
                "pass --overwrite to conceal the image again, or a different --out."
            )

    def _is_replaceable(self, path: str, is_outdated: RowPredicate) -> bool:
        row = self.previous_rows.get(path)
        return self.overwrite or (row is not None and is_outdated(row) and self.store.has_image(row))

    def save_output(self, key: str, row: BatchRow, data: bytes, is_outdated: RowPredicate) -> None:
        """Store `row` and write `data`, removing the file of the same name under the other verdict."""
        with self.store.lock:
            self.check_name(row.name, is_outdated)
            replaceable = [path for path in get_candidate_paths(row.name) if self._is_replaceable(path, is_outdated)]
            for path in replaceable:
                previous_row = self.previous_rows.get(path)
                if previous_row and previous_row.is_migrated and self.store.has_image(previous_row):
                    archive_output(self.store, previous_row)
                # Deleted before the write, so that an interruption leaves no stale file at the top level.
                if path != row.picture and os.path.lexists(self.path / path):
                    (self.path / path).unlink()
            self._public_rows.pop(row.name, None)
            self.store.put_row(key, row)  # before the file: a row without its file is recomputed
            files.write_atomically(self.path / row.picture, data, overwrite=row.picture in replaceable)
