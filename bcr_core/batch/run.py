"""The execution of a batch: one output file for each image, with all of its targets concealed."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from bcr_core.batch.layout import get_relative_path
from bcr_core.batch.options import BatchOptions
from bcr_core.batch.output_directory import OutputDirectory, open_store
from bcr_core.batch.plan import BatchItem, create_plan
from bcr_core.batch.rows import BatchRow
from bcr_core.batch.store import BatchStore
from bcr_core.batch.targets import merge_targets
from bcr_core.data.cases import CaseList
from bcr_core.errors import InputError
from bcr_core.evaluation.verdict import HIDDEN, PARTLY
from bcr_core.events import EventGenerator, Status
from bcr_core.images.io import load_image
from bcr_core.pipelines.actions import conceal_targets
from bcr_core.runs.runner import RowTask, is_main_process, run_tasks
from bcr_core.runs.store import FailedRow, Row
from bcr_core.targets import resolve_targets
from bcr_core.text.prompts import parse_prompts


@dataclass(frozen=True)
class BatchOutcome:
    """The outcome of every case of a batch."""

    rows: list[BatchRow]
    skipped: list[str]
    failed: list[FailedRow]
    left_out: dict[str, int]  # reason -> image count
    demoted: list[str]  # the new paths of stale hidden files that were moved to not-hidden/ and not replaced
    missing_count: int  # planned images without a row
    private_directory: Path


def run_batch(
    case_list: CaseList, output_directory: Path, options: BatchOptions, limit: int | None, overwrite: bool
) -> EventGenerator[BatchOutcome | None]:
    """Conceal each image that has no current row. Only the main process returns the outcome.

    A file that may not be replaced raises `InputError` before any image is processed.
    """
    store = open_store(output_directory)
    mask_paths = [path for case in case_list.cases for path in case.mask_files]
    with store.lock:
        output = OutputDirectory(store, [case_list.source.path, *case_list.images, *mask_paths], overwrite)
        plan = create_plan(case_list, output, options, limit)
        demoted_rows = _demote_outputs(output, plan.stale_rows)
    for row in demoted_rows:
        yield Status(f"Moved to {row.picture}: it may show a target that has been marked since.", is_persistent=True)
    for item in plan.items:
        if not store.get_row(item.key, BatchRow):
            output.check_name(item.output_name, item.is_same_request)

    tasks = [_create_task(item, output) for item in plan.items]
    outcome = yield from run_tasks(store, tasks, listing=partial(_list_all_rows, store, plan.items))
    if not is_main_process():
        return None
    with store.lock:
        store.write_listing([*_list_all_rows(store, plan.items), *outcome.failed])
    rows = _list_item_rows(store, plan.items)
    output_paths = {row.picture for row in rows}
    skipped = [*map(str, plan.skips), *(message for row in rows for message in row.skipped), *outcome.skipped]
    if not rows and (errors := [*skipped, *outcome.failed]):
        raise InputError(f"No case gave a result; the first error is in {errors[0]}")
    return BatchOutcome(
        rows=rows,
        skipped=list(dict.fromkeys(skipped)),
        failed=outcome.failed,
        left_out=plan.left_out,
        demoted=[row.picture for row in demoted_rows if row.picture not in output_paths and store.has_image(row)],
        missing_count=len(plan.items) - len(rows),
        private_directory=store.private_directory,
    )


def _demote_outputs(output: OutputDirectory, rows: Iterable[BatchRow]) -> list[BatchRow]:
    """Move the files of `rows` to not-hidden/, update the listings, and return the new rows."""
    with output.store.lock:
        demoted_rows = [demoted_row for row in rows if (demoted_row := output.demote_output(row))]
        if demoted_rows:
            output.store.replace_listed_rows(demoted_rows)
    return demoted_rows


def _create_task(item: BatchItem, output: OutputDirectory) -> RowTask:
    locations = "; ".join(dict.fromkeys(case.location for case in item.cases))
    labels = {"image": str(item.source_path.absolute())}
    return RowTask(item.key, locations, partial(_conceal_item, item, output), labels, item.source_path.name)


def _list_item_rows(store: BatchStore, items: Sequence[BatchItem]) -> list[BatchRow]:
    return [row for item in items if (row := store.get_row(item.key, BatchRow))]


def _list_all_rows(store: BatchStore, items: Sequence[BatchItem]) -> list[BatchRow]:
    """Return a row for every output file: those of other case lists first, then those of `items` in order."""
    item_rows = {row.picture: row for row in _list_item_rows(store, items)}
    other_rows = [row for path, row in store.get_current_rows().items() if path not in item_rows]
    return [*other_rows, *item_rows.values()]


def _conceal_item(item: BatchItem, output: OutputDirectory) -> EventGenerator[Row]:
    options = item.options
    output.check_name(item.output_name, item.is_same_request)
    # The cases of a migrated or orphaned row are unknown, so its file must not stay hidden if this task fails.
    previous_rows = output.find_previous_rows(item.source_path)
    migrated_rows = [row for row in previous_rows if row.is_migrated and row.verdict == HIDDEN]
    _demote_outputs(output, [*migrated_rows, *output.find_orphaned_rows(item.source_path)])
    image = load_image(item.source_path)
    marked_targets, skips = merge_targets(item.cases, image.size)
    targets = yield from resolve_targets(marked_targets, image, options.detector)
    perturbation = options.perturbation
    if perturbation:
        prompts = [*perturbation.prompts, *(prompt for case in item.cases for prompt in case.prompts)]
        perturbation = replace(perturbation, prompts=parse_prompts(prompts))
    result = yield from conceal_targets(image, targets, item.output_options, perturbation, options.detector)
    fields = result.to_dict()
    is_incomplete = bool(skips) or item.is_incomplete
    if result.verdict == HIDDEN and is_incomplete:
        fields["verdict"] = PARTLY
        fields["summary"] = f"An entry for this photo was skipped. Of the others: {result.summary}"
    row = BatchRow(
        **fields,
        picture=get_relative_path(item.output_name, fields["verdict"], bool(result.targets) or is_incomplete),
        sha256=hashlib.sha256(result.data).hexdigest(),
        image=str(item.source_path.absolute()),
        image_sha256=item.sha256,
        request=item.request,
        case_hashes=item.case_hashes,
        skipped=[str(skip) for skip in skips],
    )
    output.save_output(item.key, row, result.data, item.is_same_request)
    return row
