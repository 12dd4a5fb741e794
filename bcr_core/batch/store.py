"""A batch's rows: in full in the private directory, and redacted in the output directory."""

import os
from collections.abc import Iterable
from pathlib import Path

from bcr_core import files
from bcr_core.batch.layout import find_unused_name, get_candidate_paths, get_relative_path
from bcr_core.batch.rows import BatchRow, PublicRow
from bcr_core.runs import store
from bcr_core.runs.store import Row, Store

KIND = "conceal"


class BatchStore(Store):
    """A store in `private_directory` that mirrors its results.jsonl as public rows in `output_directory`."""

    def __init__(self, output_directory: Path, private_directory: Path) -> None:
        super().__init__(private_directory, KIND, image_directory=output_directory)
        self.output_directory = output_directory
        self.private_directory = private_directory

    def get_current_rows(self) -> dict[str, BatchRow]:
        """Return the newest row of each unmodified output file, by relative path."""
        return {row.picture: row for row in self.list_rows(BatchRow)}

    def append_to_listing(self, row: Row) -> None:
        """Append `row` to both listings."""
        with self.lock:
            super().append_to_listing(row)
            if isinstance(row, BatchRow):
                store.append_to_listing(self.output_directory, row.to_public())

    def write_listing(self, rows: Iterable[Row]) -> None:
        """Write both listings. Failures stay private; public rows whose full row was lost are kept."""
        with self.lock:
            rows = list(rows)
            super().write_listing(rows)
            public_rows = {row.picture: row.to_public() for row in rows if isinstance(row, BatchRow)}
            orphaned_rows = {
                row.picture: row
                for row in store.read_listing(self.output_directory, PublicRow)
                if row.picture not in public_rows and self.has_image(row)
            }
            store.write_listing(self.output_directory, [*orphaned_rows.values(), *public_rows.values()])

    def replace_listed_rows(self, rows: Iterable[BatchRow]) -> None:
        """Add `rows` to both listings, and remove the rows whose file no longer exists."""
        with self.lock:
            listed_rows = {row.picture: row for row in [*store.read_listing(self.private_directory, BatchRow), *rows]}
            self.write_listing(row for path, row in listed_rows.items() if (self.output_directory / path).exists())

    def move_output(self, row: BatchRow, stem: str) -> BatchRow:
        """Move the file of `row` to an unused name from `stem`, in the subdirectory for `row.verdict`.

        Returns the row with its new path, which is stored too.
        """

        def is_taken(name: str) -> bool:
            paths = (path for path in get_candidate_paths(name) if path != row.picture)
            return any(os.path.lexists(self.output_directory / path) for path in paths)

        name = find_unused_name(stem, Path(row.picture).suffix, is_taken)
        moved_row = row.model_copy(update={"picture": get_relative_path(name, row.verdict)})
        destination = self.output_directory / moved_row.picture
        self.put_row(files.hash_values(moved_row.picture, moved_row.sha256), moved_row)
        destination.parent.mkdir(parents=True, exist_ok=True)
        (self.output_directory / row.picture).rename(destination)
        return moved_row
