"""The plan of a batch: one item for each source image, and the previous outputs that are stale."""

from dataclasses import dataclass
from pathlib import Path

from bcr_core import files
from bcr_core.batch.options import BatchOptions
from bcr_core.batch.output_directory import OutputDirectory
from bcr_core.batch.rows import BatchRow
from bcr_core.batch.targets import group_by_image
from bcr_core.data.annotations import SkippedInput
from bcr_core.data.case import Case
from bcr_core.data.cases import OVER_LIMIT_REASON, CaseList
from bcr_core.errors import InputError
from bcr_core.evaluation.verdict import HIDDEN
from bcr_core.images.output import FORMAT_SUFFIXES, OutputOptions


@dataclass(frozen=True)
class BatchItem:
    """One source image with all of its cases."""

    cases: list[Case]
    options: BatchOptions
    output_options: OutputOptions
    sha256: str  # of the source file
    case_hashes: list[str]
    output_name: str
    request: str  # see `BatchRow.request`
    key: str  # of its row in the store
    is_incomplete: bool  # a skipped entry of the case list belongs, or may belong, to this image

    @property
    def source_path(self) -> Path:
        """The path of the source image."""
        return self.cases[0].image

    def is_same_request(self, row: BatchRow) -> bool:
        """Return whether `row` was produced from this item's cases and options, whatever the weights and code."""
        if not row.is_migrated:
            return row.request == self.request
        # A migrated row records only some of the options, so its file is archived before it is replaced.
        if not (options := self.options.perturbation):
            return False
        stored, settings = row.model_dump(), options.settings
        names = {target["object"] for target in stored.get("targets") or [stored] if not target.get("named_by_model")}
        return (
            row.image_sha256 in (self.sha256, None)
            and (row.model, row.method, row.seed) == (options.spec.id, settings.method, settings.seed)
            and row.eps == settings.eps
            and ("grid" not in stored or row.reach == settings.reach)  # version 0.1.0 had no reach
            and names <= {case.object for case in self.cases}
        )


@dataclass(frozen=True)
class BatchPlan:
    """The work of a batch, and the input that it excludes."""

    items: list[BatchItem]
    skips: list[SkippedInput]
    left_out: dict[str, int]  # reason -> image count
    stale_rows: list[BatchRow]  # hidden outputs of previous runs that may show something marked in this case list


def create_plan(case_list: CaseList, output: OutputDirectory, options: BatchOptions, limit: int | None) -> BatchPlan:
    """Return the plan for the first `limit` images of `case_list`, with their names reserved in `output`."""
    incomplete_paths = [skip.image for skip in case_list.skips if skip.image]
    if any(skip.image is None for skip in case_list.skips):  # such an entry could belong to any image
        incomplete_paths = case_list.images
    incomplete_ids = {files.get_file_id(path) for path in incomplete_paths}
    revisions = options.revisions
    items, skips, left_out = [], list(case_list.skips), case_list.excluded.copy()
    stale_rows = [row for path in set(incomplete_paths) for row in _find_hidden_rows(output, path)]
    stale_rows += [row for path in set(incomplete_paths) for row in output.find_orphaned_rows(path)]

    for index, cases in enumerate(group_by_image(case_list.cases)):
        path = cases[0].image
        case_hashes = [files.hash_values(case.identity) for case in cases]
        stale_rows += [
            row
            for row in _find_hidden_rows(output, path)
            if row.case_hashes is not None and not set(case_hashes) <= set(row.case_hashes)
        ]
        if limit and index >= limit:
            left_out[OVER_LIMIT_REASON] += 1
            continue
        try:
            if output.is_output(path):
                raise InputError(f"{path} is an output of this batch; name the original photo, or pass another --out.")
            sha256 = files.hash_file(path)
            is_for_posting = any(case.is_search or case.output_name for case in cases)
            output_options = options.output.resolve_options(path, is_for_posting)
        except InputError as error:
            skips += [SkippedInput(case.location, str(error), path) for case in cases]
            continue
        stem = next((case.output_name for case in cases if case.output_name), path.stem)
        name = output.assign_name(path, stem, FORMAT_SUFFIXES[output_options.format])
        request = files.hash_values(sha256, case_hashes, options.get_request(output_options))
        is_incomplete = files.get_file_id(path) in incomplete_ids
        key = files.hash_values(request, name, is_incomplete, revisions)
        items.append(BatchItem(cases, options, output_options, sha256, case_hashes, name, request, key, is_incomplete))

    # Identical copies of an image match each other's rows by digest; a row that an item resumes from is not stale.
    resumed_paths = {row.picture for item in items if (row := output.store.get_row(item.key, BatchRow))}
    return BatchPlan(items, skips, dict(left_out), [row for row in stale_rows if row.picture not in resumed_paths])


def _find_hidden_rows(output: OutputDirectory, source_path: Path) -> list[BatchRow]:
    """Return the rows of the previous hidden outputs of `source_path`."""
    return [row for row in output.find_previous_rows(source_path) if row.verdict == HIDDEN]
