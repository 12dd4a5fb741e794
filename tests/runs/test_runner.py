from functools import partial

import pytest

from bcr_core.errors import InputError, LoadError
from bcr_core.events import run_to_completion
from bcr_core.runs.runner import RowTask, run_tasks
from bcr_core.runs.store import Row, Store


class SimulatedKill(BaseException):
    """Simulates termination by the out-of-memory killer."""


@pytest.fixture
def run_three_tasks(tmp_path):
    """Return a function that runs tasks a, b and c, raising `errors[name]`, and returns (started names, outcome)."""

    def run_three_tasks(**errors):
        started_names = []

        def build_row(name):
            yield from ()
            started_names.append(name)
            if name in errors:
                raise errors[name]
            return Row()

        tasks = [RowTask(name, name, partial(build_row, name)) for name in "abc"]
        return started_names, run_to_completion(run_tasks(Store(tmp_path, "test"), tasks))

    return run_three_tasks


def test_input_error_skips_and_other_errors_fail_one_row(run_three_tasks):
    _, outcome = run_three_tasks(a=InputError("No box."), b=ZeroDivisionError("oops"))
    assert outcome.summary == {"skipped": ["a: No box."], "failed": ["b: ZeroDivisionError: oops"]}
    assert run_three_tasks()[0] == ["a", "b"]


@pytest.mark.parametrize("error", [LoadError("No such model."), OSError(28, "No space left on device")])
def test_fatal_error_stops_run(run_three_tasks, error):
    with pytest.raises(type(error)):
        run_three_tasks(b=error)
    assert run_three_tasks()[0] == ["b", "c"]


def test_case_that_killed_process_runs_last(run_three_tasks):
    with pytest.raises(SimulatedKill):
        run_three_tasks(a=SimulatedKill())
    assert run_three_tasks()[0] == ["b", "c", "a"]


def test_corrupt_row_is_recomputed_and_newer_format_rejected(run_three_tasks, tmp_path):
    run_three_tasks()
    (tmp_path / "rows/test/b.json").write_text('{"form')
    assert run_three_tasks()[0] == ["b"]
    (tmp_path / "rows/test/b.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="format 2"):
        run_three_tasks()
