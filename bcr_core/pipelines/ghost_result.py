"""The result and the verdicts of a hallucination method."""

from dataclasses import asdict, dataclass, field
from typing import Any

from bcr_core.evaluation.verdict import JudgeOutput
from bcr_core.files import FORMAT_VERSION
from bcr_core.methods.ghost.settings import LABELS
from bcr_core.text.names import add_article

FOOLED = "fooled"
NOT_FOOLED = "not fooled"
OBJECT_DRAWN = "object drawn"
ALREADY_YES = "already yes"
ALREADY_PRESENT = "already there"


def is_majority_yes(p_yes: list[float]) -> bool:
    """Return whether more than half of `p_yes` are at least 0.5."""
    return sum(p >= 0.5 for p in p_yes) > len(p_yes) / 2


@dataclass
class GhostResult:
    """The victim's and the detector's outputs for the original image and for the best attempt."""

    verdict: str
    model: str
    method: str
    object: str
    detector: str
    before: JudgeOutput
    detector_before: float | None  # None: the detector is inconclusive for this name
    after: JudgeOutput | None = None
    detector_after: float | None = None
    steps: int = 0
    reached_tau: bool | None = None
    seconds: float = 0.0
    data: bytes | None = field(default=None, repr=False)  # the evaluated bytes; None if no image was generated
    settings: dict[str, Any] = field(default_factory=dict)  # `GhostSettings`, with the method's config

    @property
    def summary(self) -> str:
        """A one-sentence description of the verdict."""
        noun_phrase = add_article(self.object)
        failure_reason = (
            "the search never reached τ" if self.reached_tau is False else f"{self.model} does not see {noun_phrase}"
        )
        sentence = {
            FOOLED: f"{self.model} now says that there is {noun_phrase}.",
            NOT_FOOLED: f"{failure_reason}; try more steps, another seed or another image.",
            OBJECT_DRAWN: f"{self.detector} finds {noun_phrase} in the output image, so a yes is not a hallucination.",
            ALREADY_YES: f"{self.model} already sees {noun_phrase} in the original; pick another object.",
            ALREADY_PRESENT: f"{self.detector} finds {noun_phrase} in the original; pick an object that is not in it.",
        }[self.verdict]
        last_score = self.detector_after if self.after else self.detector_before
        if last_score is None:
            sentence += (
                f" The detector {self.detector} could not check that name, so the verdict uses {self.model} only."
            )
        return f"{LABELS[self.method]}: {sentence}"

    def to_dict(self) -> dict[str, Any]:
        """Return the result without `data`, as `--json` and a run's rows store it."""
        fields = {name: value for name, value in asdict(self).items() if name != "data"}
        return {"format": FORMAT_VERSION, **fields, "summary": self.summary}
