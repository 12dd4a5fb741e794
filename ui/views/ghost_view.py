"""The view model of a GHOST result."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bcr_core.evaluation.verdict import JudgeOutput
from bcr_core.pipelines import ghost_result as verdicts
from bcr_core.pipelines.ghost_result import GhostResult
from bcr_core.text.names import add_article

from ..queue.jobs import JobRecord
from ..queue.tasks import GhostCard, GhostTask
from . import captions


@dataclass(frozen=True)
class GhostView:
    """A GHOST result and the task that produced it."""

    result: GhostResult
    path: Path | None  # None if no image was generated
    task: GhostTask
    outdated: bool  # the current form differs from `task`

    @property
    def object_phrase(self) -> str:
        """The object's name with an indefinite article, such as "a boat"."""
        return add_article(self.result.object)

    @property
    def headline(self) -> str:
        """A one-line verdict."""
        return {
            verdicts.FOOLED: f"The model now sees {self.object_phrase}",
            verdicts.NOT_FOOLED: f"The model still does not see {self.object_phrase}",
            verdicts.OBJECT_DRAWN: f"The new picture really shows {self.object_phrase}",
            verdicts.ALREADY_YES: f"The model saw {self.object_phrase} to begin with",
            verdicts.ALREADY_PRESENT: f"The photo already shows {self.object_phrase}",
        }[self.result.verdict]

    def highlight_caption(self, output: JudgeOutput) -> list[captions.CaptionSpan]:
        """Return the caption of `output` with the object's mentions highlighted."""
        return captions.highlight_mentions(output.caption, (self.result.object,))

    @staticmethod
    def format_yes_count(output: JudgeOutput) -> str:
        """Return "yes to N of M wordings", counting prompts with P(yes) >= 0.5."""
        return (
            f"yes to {sum(probability >= 0.5 for probability in output.p_yes.values())} of {len(output.p_yes)} wordings"
        )


def get_latest_view(jobs: Sequence[JobRecord], current_task: GhostTask | None) -> GhostView | None:
    """Return the view of the latest result in `jobs` whose file has not been deleted, or None."""
    for job in reversed(jobs):
        for card in job.get_outputs(GhostCard):
            if isinstance(job.task, GhostTask) and (card.path is None or card.path.exists()):
                return GhostView(card.result, card.path, job.task, outdated=job.task != current_task)
    return None
