"""Runs tasks and stores their rows, with resumption, per-task error handling and sharding across processes."""

import os
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from bcr_core import files
from bcr_core.errors import InputError, LoadError, format_error, is_expected, is_out_of_memory
from bcr_core.events import EventGenerator, Status
from bcr_core.runs.store import FailedRow, Row, Store

if TYPE_CHECKING:
    from accelerate import PartialState

BARRIER_TIMEOUT = timedelta(days=30)  # must cover the slowest shard; torch's default is minutes


@dataclass(frozen=True)
class RowTask:
    """The computation of one row."""

    key: str  # hash of all inputs of the row
    case: str  # label in messages; consecutive tasks of one case run in the same process and can share caches
    build_row: Callable[[], EventGenerator[Row]]  # saves the row's image, if any, and returns the row
    labels: dict[str, str] = field(default_factory=dict)  # extra fields of the task's `FailedRow`
    title: str = ""  # progress label; defaults to `case`


@dataclass
class RunOutcome:
    """The tasks that produced no row, gathered from all processes."""

    skipped: list[str] = field(default_factory=list)  # invalid inputs, formatted as "case: cause"
    failed: list[FailedRow] = field(default_factory=list)

    def __add__(self, other: "RunOutcome") -> "RunOutcome":
        return RunOutcome(self.skipped + other.skipped, self.failed + other.failed)

    @property
    def messages(self) -> list[str]:
        """The failure messages, followed by the skip messages."""
        return [*map(str, self.failed), *self.skipped]

    @property
    def summary(self) -> dict[str, list[str]]:
        """The `skipped` and `failed` entries of summary.json."""
        return {"skipped": self.skipped, "failed": [str(row) for row in self.failed]}


def get_process_state() -> "PartialState":
    """Return the distributed state set up by `accelerate launch`, if any. The first call assigns the GPUs."""
    import torch
    from accelerate import PartialState

    return PartialState(cpu=not torch.cuda.is_available(), timeout=BARRIER_TIMEOUT)


def is_distributed() -> bool:
    """Return whether a launcher started this process. A single process imports neither accelerate nor torch."""
    return "WORLD_SIZE" in os.environ


def is_main_process() -> bool:
    """Return whether this is the only process, or the first of several."""
    return not is_distributed() or get_process_state().is_main_process


def run_tasks(
    store: Store,
    tasks: Sequence[RowTask],
    prepare: Callable[[], EventGenerator[object]] | None = None,
    listing: Callable[[], Iterable[Row]] | None = None,
    activity: str | None = None,
) -> EventGenerator[RunOutcome]:
    """Run the `tasks` whose rows `store` lacks. Return their outcome after all processes have finished.

    `prepare` runs before a process's first task, so its errors are fatal and its time is excluded from the rows.
    `listing` returns all rows of results.jsonl; if given, that file is updated after each new row.
    `activity` replaces the per-case progress lines with one counter.
    """
    pending = [task for task in tasks if not store.get_row(task.key, Row)]
    cases = [list(group) for _, group in groupby(pending, lambda task: task.case)]
    if is_distributed():
        get_process_state().wait_for_everyone()  # all processes must shard the same `cases`
    with get_process_state().split_between_processes(cases) if is_distributed() else nullcontext(cases) as shard:
        worker = _Worker(store, listing)
        if shard and prepare:
            yield from prepare()
        yield from worker.run_cases(shard, activity)
    if not is_distributed():
        return worker.outcome
    from accelerate.utils import gather_object

    skipped = gather_object(worker.outcome.skipped)
    return RunOutcome(list(dict.fromkeys(skipped)), gather_object(worker.outcome.failed))


def _is_fatal(error: Exception) -> bool:
    """Return whether `error` would recur in every task, as a model load failure or a full disk does."""
    return isinstance(error, LoadError | OSError) and not is_out_of_memory(error)


class _Worker:
    """Runs the shard of one process."""

    def __init__(self, store: Store, listing: Callable[[], Iterable[Row]] | None) -> None:
        self.store = store
        self.listing = listing
        self.outcome = RunOutcome()
        self.has_new_rows = False

    def run_cases(self, cases: list[list[RowTask]], activity: str | None) -> EventGenerator[None]:
        # Cases with a leftover marker run last: one that gets the process killed must not block the others.
        cases = sorted(cases, key=lambda tasks: any(self._get_marker_path(task).exists() for task in tasks))
        try:
            for number, tasks in enumerate(cases, 1):
                progress = f"{number} of {len(cases)}"
                if activity:
                    yield Status(f"{activity}: {progress}")
                else:
                    yield Status(f"{progress}: {tasks[0].title or tasks[0].case}", is_persistent=True)
                for task in tasks:
                    yield from self._run_task(task)
        finally:
            if self.listing and self.has_new_rows:
                with self.store.lock:
                    self.store.write_listing(self.listing())

    def _get_marker_path(self, task: RowTask) -> Path:
        return self.store.rows_directory / f"{task.key}.started"

    def _run_task(self, task: RowTask) -> EventGenerator[None]:
        if self.store.get_row(task.key, Row):  # already stored by a task with the same key
            return
        files.write_atomically(self._get_marker_path(task), b"")
        try:
            row = yield from task.build_row()
        except InputError as error:
            yield from self._record_skip(task, error)
        except Exception as error:
            if _is_fatal(error):
                self._get_marker_path(task).unlink()
                raise
            yield from self._record_failure(task, error)
        else:
            self._store_row(task, row)
        self._get_marker_path(task).unlink(missing_ok=True)

    def _store_row(self, task: RowTask, row: Row) -> None:
        with self.store.lock:
            self.store.put_row(task.key, row)
            if self.listing and self.has_new_rows:
                self.store.append_to_listing(row)
            elif self.listing:
                self.store.write_listing(self.listing())
        self.has_new_rows = True

    def _record_skip(self, task: RowTask, error: InputError) -> EventGenerator[None]:
        message = f"{task.case}: {error}"
        if message not in self.outcome.skipped:
            self.outcome.skipped.append(message)
            yield Status(f"Skipped {message}", is_persistent=True)

    def _record_failure(self, task: RowTask, error: Exception) -> EventGenerator[None]:
        cause = format_error(error) if is_expected(error) else f"{type(error).__name__}: {error}"
        if not is_expected(error) and all(row.error != cause for row in self.outcome.failed):
            yield Status("".join(traceback.format_exception(error)), is_persistent=True)
        failure = FailedRow.model_validate({"case": task.case, **task.labels, "error": cause})
        self.outcome.failed.append(failure)
        yield Status(f"Failed {failure}", is_persistent=True)
        traceback.clear_frames(error.__traceback__)  # the frames reference activations
        if "torch" in sys.modules:
            from bcr_core.models.loading import hardware

            hardware.release_memory()
