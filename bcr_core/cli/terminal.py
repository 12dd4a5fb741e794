"""Progress on standard error, results on standard output."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from bcr_core.evaluation.evidence import Evidence
from bcr_core.evaluation.verdict import JudgeOutput
from bcr_core.events import Event, EventGenerator, Listener, Status, run_to_completion

T = TypeVar("T")
STEPS_BETWEEN_LINES = 10
CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")  # a model's text must not control the terminal


class _ProgressDisplay:
    """A progress bar on a terminal. In a log or a pipe: each new status, and every tenth step."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        self.console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
        self.bar = Progress(*columns, console=self.console, transient=True)
        self.task = self.bar.add_task("", total=None)
        self.last_pattern = ""

    def show_event(self, event: Event) -> None:
        if isinstance(event, Status):
            pattern = re.sub(r"[\d.]+", "", event.text)  # a status in which only the numbers change is not new
            self._write_line(event.text, is_new=pattern != self.last_pattern, is_persistent=event.is_persistent)
            self.last_pattern = pattern
        elif event.terms:
            self.bar.update(self.task, completed=event.number, total=event.limit)
            p_yes = event.watched.get("P(yes)")  # preferred, because the loss rises when a term is added
            metric = f"loss {sum(event.terms.values()):.4g}" if p_yes is None else f"P(yes) {p_yes:.2f}"
            text = f"{event.method} step {event.number} of at most {event.limit}, {metric}"
            self._write_line(text, is_new=event.number % STEPS_BETWEEN_LINES == 1, is_persistent=False)

    def _write_line(self, text: str, is_new: bool, is_persistent: bool) -> None:
        text = CONTROL_CHARACTERS.sub(" ", text)
        if self.console.is_terminal:
            self.bar.update(self.task, description=text)
            self.bar.start()
        if is_persistent or (is_new and not self.console.is_terminal):
            self.console.print(text)


@contextmanager
def show_progress() -> Iterator[Listener]:
    """Yield a listener that shows a job's events on standard error."""
    display = _ProgressDisplay()
    try:
        yield display.show_event
    finally:
        if display.console.is_terminal:
            display.bar.stop()


def run_with_progress(job: EventGenerator[T]) -> T:
    """Run `job` to completion, showing its progress."""
    with show_progress() as listener:
        return run_to_completion(job, listener)


def print_result(as_json: bool, data: dict[str, Any], *lines: str) -> None:
    """Print a command's result on standard output: `data` as JSON, or else the lines."""
    text = json.dumps(data, indent=1) if as_json else CONTROL_CHARACTERS.sub(" ", "\n".join(lines))
    sys.stdout.buffer.write((text + "\n").encode(sys.stdout.encoding, "replace"))


def format_judge_output(label: str, output: JudgeOutput) -> str:
    """Return the caption, then a line for each question with its P(yes)."""
    lines = [f"  P(yes) {p_yes:.2f}: {question}" for question, p_yes in output.p_yes.items()]
    return "\n".join([f"{label}: {' '.join(output.caption.split())}", *lines])


def format_evidence(heading: str, evidence: Sequence[Evidence]) -> list[str]:
    """Return `heading` and two lines for each target, judge and prompt, with the first transform's answer."""
    groups: dict[tuple[str, str, str], list[Evidence]] = {}
    for item in evidence:
        groups.setdefault((item.target, item.judge, item.prompt), []).append(item)
    lines = [heading] if groups else []
    for first, *others in groups.values():
        same_view = [first, *(item for item in others if item.sharing == first.sharing)]
        other_views = dict.fromkeys(item.sharing for item in others if item.sharing != first.sharing)
        views = first.sharing + (f"; also {', '.join(other_views)}" if other_views else "")
        answer = " ".join(first.answer.split())
        if first.p_yes is not None:
            control = "" if first.control_p_yes is None else f"; {first.control_p_yes:.2f} with the region removed"
            answer += f" (P(yes) {first.p_yes:.2f}{control})"
        revealed = ", ".join(item.reveals for item in same_view)
        lines += [f"  {revealed}, by {first.judge} ({views}): {first.prompt}".rstrip(), f"    {answer}"]
    return lines
