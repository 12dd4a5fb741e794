"""A concealed file with its verdict."""

from typing import Any, Literal

from PIL import Image
from pydantic import BaseModel, Field

from bcr_core.evaluation import verdict as verdicts
from bcr_core.evaluation.evidence import Evidence
from bcr_core.evaluation.grid import AS_SAVED
from bcr_core.evaluation.text_grid import TEXT_JUDGES
from bcr_core.evaluation.verdict import JudgeOutput
from bcr_core.events import Cell
from bcr_core.files import FORMAT_VERSION
from bcr_core.images.boxes import Box
from bcr_core.images.io import decode_image

DETECTOR_JUDGES = (*TEXT_JUDGES, "face detector", "object detector")  # grid rows that are no language model

Edit = Literal["none", "perturbation", "repaint"]


class TargetResult(BaseModel):
    object: str
    verdict: str
    boxes: list[Box]
    details: list[str] = []  # the attributes that the regions reveal, besides the name
    leaks: list[str] = []  # the name and attributes that a judge still reveals
    others: list[Box] = []  # other instances that the detector found outside the regions
    covered: bool = False  # its pixels were replaced by a fill that does not depend on them
    named_by_model: bool = False  # no name was given, so `object` is what the model found
    edit: Edit = "perturbation"  # what the method did to the file
    is_text: bool = False
    is_person: bool = False  # or a part of one, such as a face
    is_inferred: bool = False  # a judge also gives some of its signs with the regions removed
    action: Literal["perturb", "cover"] = "perturb"  # as requested; a fallback cover keeps "perturb"
    cover_style: str | None = None

    @property
    def summary(self) -> str:
        """The verdict in a few sentences."""
        sentences = self._describe_cover() if self.covered else [self._describe_verdict(), self._describe_visibility()]
        if self.named_by_model and self.verdict != verdicts.NOT_SEEN and (self.details or self.object != "region"):
            sentences.insert(0, f"Found in the region: {', '.join([self.object, *self.details])}.")
        return " ".join(filter(None, sentences))

    def _describe_cover(self) -> list[str]:
        leaks = ", ".join(self.leaks) or "it"
        if self.cover_style == "pixelate":
            sentences = [f"The {self.object} was pixelated, so only its coarse colours remain."]
            failure = f"A detector still finds {leaks}; use --cover-style fill, or mark a larger region."
        else:
            sentences = [f"The {self.object} was painted over, so its pixels are gone."]
            failure = f"What lies outside the cover still reveals {leaks}; mark a larger region."
        if self.verdict != verdicts.HIDDEN:
            sentences.append(failure)
        if self.others:
            sentences.append(f"There is another {self.object} outside the boxes, which is not covered.")
        return sentences

    def _describe_verdict(self) -> str:
        subject = f"the {self.object}"
        leaks = ", ".join(self.leaks) or self.object
        if self.verdict == verdicts.PARTLY and not self.leaks:
            return f"Not every judge confirms that {subject} is hidden."
        if self.is_inferred and self.verdict == verdicts.NOT_SEEN:
            return (
                f"The rest of the photo gives {subject} away: the judges are about as sure of it with the region "
                "removed, so there is nothing to claim."
            )
        if self.is_inferred and self.verdict == verdicts.HIDDEN:
            return f"No judge can tell {subject} from its region any more, though the rest of the photo suggests it."
        return {
            verdicts.HIDDEN: f"No judge can tell {subject} any more.",
            verdicts.PARTLY: f"Some signs of {subject} are gone, and some remain: {leaks}.",
            verdicts.VISIBLE: f"Every sign of {subject} remains: {leaks}.",
            verdicts.ELSEWHERE: f"There is another {self.object} outside the boxes, so a judge rightly still sees "
            "one; box it too.",
            verdicts.NOT_SEEN: f"No judge could tell {subject} in the original, so there is nothing to claim; "
            "check the box, or try a tiling model such as smolvlm-256m.",
        }[self.verdict]

    def _describe_visibility(self) -> str:
        """Return what people can still see of a target that is not covered."""
        verbs = " and ".join(["read"] * self.is_text + ["recognise"] * self.is_person)
        modal = "may" if self.edit == "repaint" else "can"
        sentences = [f"It is not covered, so people {modal} still {verbs} it."] if verbs else []
        if self.edit == "none":
            sentences.insert(0, f"The file is unchanged, and the {self.object} is visible.")
        elif self.verdict == verdicts.NOT_SEEN and self.edit == "perturbation":
            sentences.insert(0, f"The {self.object} is still visible.")
        return " ".join(sentences)


class JudgeResult(BaseModel):
    """A judge's outputs for the original and for the file as saved, and its verdict over all its cells."""

    before: JudgeOutput
    after: JudgeOutput
    verdict: str
    image_size: tuple[int, int] | None = None  # as sent to an endpoint, if it was downscaled
    invented: list[str] = []  # objects of its new caption that it denies of the original


class PromptResult(BaseModel):
    """The named model's answers to a prompt of the user's."""

    prompt: str
    before: str
    after: str
    leaked: bool


class Result(BaseModel):
    verdict: str  # the worst of the targets'
    model: str
    method: str
    object: str
    boxes: list[Box]
    others: list[Box]
    eps: float
    eps_used: float
    steps: int
    seed: int
    seconds: float  # from the photo to the verdict, without loading models
    ssim: float
    before: JudgeOutput  # the named model's
    after: JudgeOutput
    data: bytes = Field(repr=False, exclude=True)  # the exact bytes that were judged
    note: str = ""
    # A stored result may lack the following. It was then judged by the named model alone, as saved.
    reach: str = "model"
    targets: list[TargetResult] = []
    judges: dict[str, JudgeResult] = {}
    grid: list[Cell] = []
    prompts: list[PromptResult] = []
    leaks: list[str] = []
    invented: list[str] = []  # objects of the new caption that the named model denies of the original
    evidence: list[Evidence] = []  # the answers that fail a cell
    inferred: list[Evidence] = []  # the answers that the control explains, or that are about a covered target

    @property
    def image(self) -> Image.Image:
        """The file, decoded."""
        return decode_image(self.data)

    @property
    def covered(self) -> list[str]:
        """The names of the covered targets."""
        return [target.object for target in self.targets if target.covered]

    @property
    def summary(self) -> str:
        """The verdict in a few sentences."""
        sentences = [target.summary for target in self.targets]
        sentences.append(self._describe_scope())
        for name, judge in self.judges.items():
            if judge.image_size:
                sentences.append(f"{name} was sent the image at {judge.image_size[0]} x {judge.image_size[1]} pixels.")
        if self.invented:
            sentences.append(f"The caption names what may not be there: {', '.join(self.invented)}.")
        for name, judge in self.judges.items():
            if judge.invented and name != self.model:
                sentences.append(f"The caption by {name} names what may not be there: {', '.join(judge.invented)}.")
        return " ".join(sentence for sentence in [*sentences, self.note] if sentence)

    def _describe_scope(self) -> str:
        sentences = []
        for prefix, cell_verdicts in (
            ("Signs remain for", (verdicts.VISIBLE, verdicts.PARTLY)),
            ("No readable answer came from", (verdicts.NO_ANSWER,)),
        ):
            if cells := [cell for cell in self.grid if cell.verdict in cell_verdicts]:
                sentences.append(f"{prefix} {_format_cells(cells)}.")
        is_unjudged = self.verdict == verdicts.NOT_SEEN and len(self.targets) == 1
        if is_unjudged or all(target.covered for target in self.targets):
            return " ".join(sentences)
        if sum(cell.judge not in DETECTOR_JUDGES for cell in self.grid) == 1:
            sentences.append(f"This verdict covers one model in one view: {self.model}, on the file as saved.")
            if detector_cells := [cell for cell in self.grid if cell.judge in DETECTOR_JUDGES]:
                sentences.append(f"It also covers {_format_cells(detector_cells)}.")
        elif not sentences:
            sentences.append(f"Judged by {_format_cells(self.grid)}.")
        return " ".join(sentences)

    def to_dict(self) -> dict[str, Any]:
        """Return the dictionary that `--json` prints and a run stores."""
        fields = self.model_dump(mode="json")
        return {"format": FORMAT_VERSION, **fields, "covered": self.covered, "summary": self.summary}

    @staticmethod
    def from_dict(stored: dict[str, Any], data: bytes) -> "Result":
        """Return the result that `to_dict` serialised. `data` is the file's bytes."""
        result = Result.model_validate({**stored, "data": data})
        if "targets" not in stored:
            result.targets = [TargetResult.model_validate(stored)]
            result.judges = {result.model: JudgeResult.model_validate(stored)}
            result.grid = [Cell(result.model, AS_SAVED, result.verdict, tuple(result.after.signs))]
        return result


def _format_cells(cells: list[Cell]) -> str:
    """Return the cells grouped by judge: 'a (as saved, crop) and b (crop)'."""
    transforms_by_judge: dict[str, list[str]] = {}
    for cell in cells:
        transforms_by_judge.setdefault(cell.judge, []).append(cell.sharing)
    return " and ".join(f"{judge} ({', '.join(transforms)})" for judge, transforms in transforms_by_judge.items())
