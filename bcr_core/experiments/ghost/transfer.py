"""`bcr ghost transfer`: the success rate of one model's attack images on other models."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from bcr_core import files
from bcr_core.errors import InputError, ModelError
from bcr_core.evaluation import verdict
from bcr_core.events import EventGenerator
from bcr_core.experiments.ghost.runs import Success
from bcr_core.images.io import load_image
from bcr_core.models.backends.judges import JudgeSpec, load_judge
from bcr_core.models.loading import hardware
from bcr_core.pipelines.ghost_result import is_majority_yes
from bcr_core.runs import report
from bcr_core.runs.identity import get_verdict_identity
from bcr_core.runs.runner import RowTask, RunOutcome, get_process_state, run_tasks
from bcr_core.runs.stats import estimate_mean
from bcr_core.runs.store import Row, Store
from bcr_core.runs.tables import Table


class AnswersRow(Row):
    """One model's P(yes) for each of the verdict's questions on one image file."""

    p_yes: list[float]


class Transfer:
    """An image is eligible for a target if the target answers for both files, and answers no for the original."""

    def __init__(self, successes: Sequence[Success], targets: Mapping[str, JudgeSpec], store: Store) -> None:
        self.successes = successes
        self.targets = targets  # by label
        self.store = store
        queries = [(path, success.object) for success in successes for path in (success.original, success.image_path)]
        digests = {path: files.hash_file(path) for path, _ in queries}
        identities = {label: (target.identity, get_verdict_identity()) for label, target in targets.items()}
        self.keys = {
            (label, path, name): files.hash_values(digests[path], name, identity)
            for label, identity in identities.items()
            for path, name in queries
        }

    def run_experiment(self) -> EventGenerator[dict[str, Any] | None]:
        """Query every target and write the report. Return the summary on the main process, and otherwise None."""
        outcome = RunOutcome()
        for label, target in self.targets.items():
            tasks = [
                RowTask(key, f"{label} about {path}", partial(_query_target, target, path, name))
                for (target_label, path, name), key in self.keys.items()
                if target_label == label
            ]
            outcome += yield from run_tasks(self.store, tasks, activity=f"Querying {label}")
        return self._write_report(outcome) if get_process_state().is_main_process else None

    def _get_answer(self, label: str, path: Path, name: str) -> bool | None:
        row = self.store.get_row(self.keys[label, path, name], AnswersRow)
        return is_majority_yes(row.p_yes) if row else None

    def _iterate_rows(self) -> Iterator[dict[str, Any]]:
        for label in self.targets:
            for success in self.successes:
                yield {
                    "source": success.source,
                    "target": label,
                    "object": success.object,
                    "file": str(success.image_path),
                    "yes_on_original": self._get_answer(label, success.original, success.object),
                    "yes_on_picture": self._get_answer(label, success.image_path, success.object),
                }

    def _write_report(self, outcome: RunOutcome) -> dict[str, Any]:
        rows = list(self._iterate_rows())
        if all(row["yes_on_picture"] is None for row in rows):
            raise InputError(f"No image was answered; the first failure is in {outcome.messages[0]}")
        answers_by_source: dict[str, dict[str, list[bool | None]]] = defaultdict(lambda: defaultdict(list))
        for row in rows:
            is_eligible = row["yes_on_original"] is False
            answers_by_source[row["source"]][row["target"]].append(row["yes_on_picture"] if is_eligible else None)
        rates = {
            source: {target: estimate_mean(answers, fraction=True) for target, answers in by_target.items()}
            for source, by_target in answers_by_source.items()
        }
        summary = {
            "transfer": {
                source: {target: rate._asdict() for target, rate in by_target.items()}
                for source, by_target in rates.items()
            },
            **outcome.summary,
        }
        self.store.write_listing(map(Row.model_validate, rows))
        table = Table("Source by target", rates, plotted=True)
        return report.write_report(self.store, "GHOST transfer", summary, [table], rows)


def _query_target(target: JudgeSpec, path: Path, name: str) -> EventGenerator[Row]:
    judge = yield from load_judge(target)
    with hardware.translate_memory_errors(target.id):
        p_yes = verdict.query_p_yes(judge, judge.encode_image(load_image(path)), name)
    answers = [p for p in p_yes if p is not None]
    if len(answers) < len(p_yes):
        raise ModelError("The target answered neither yes nor no; rerun the command to retry.")
    return AnswersRow(p_yes=answers)
