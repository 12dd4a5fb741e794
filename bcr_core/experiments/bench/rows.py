"""The stored rows of a benchmark. The fields of the row models are the JSON keys of format 1."""

from collections.abc import Sequence
from typing import Any

from bcr_core.errors import InputError
from bcr_core.evaluation.attributes import Colour, Detail, Noun, PromptAnswer, TargetAttributes, Text
from bcr_core.evaluation.verdict import JudgeOutput
from bcr_core.events import Cell
from bcr_core.images.boxes import Box
from bcr_core.pipelines.result import JudgeResult
from bcr_core.runs.store import Row

CellKey = tuple[str, str]  # of a cell: its judge, and its transform or defence


class BenchRow(Row):
    """One method on one case: `Result`'s fields and the scores."""

    picture: str
    case: str
    image: str
    method: str
    model: str
    object: str
    boxes: list[Box]
    verdict: str
    reach: str = "model"
    seed: int
    seconds: float
    before: JudgeOutput
    after: JudgeOutput
    picture_sha256: str = ""  # part of the key of a check row
    shortened: bool = False  # a limit on steps or time ended it early
    invented: list[str] = []
    grid: list[Cell] = []
    judges: dict[str, JudgeResult] = {}
    contents: list[dict[str, Any]] = []  # serialised `TargetAttributes`, for judges that run later
    checks: list[Cell] = []  # those judges' cells, which are no part of `verdict`; only in results.jsonl
    by_name: list[Cell] = []  # the same cells, judged by the caption and the yes/no questions alone

    def get_cells(self, by_name: bool = False) -> dict[CellKey, Cell]:
        """Return the cells by key: those of the full verdict, or with `by_name` those of the name alone."""
        cells = self.by_name if by_name else [*self.grid, *self.checks]
        return {(cell.judge, cell.sharing): cell for cell in cells}


class CheckRow(Row):
    """One judge's cells for one stored image."""

    cells: list[Cell]
    by_name: list[Cell]
    as_saved: JudgeResult | None = None  # its outputs, if it is a language model that saw the file as saved


def serialise_attributes(attributes: Sequence[TargetAttributes]) -> list[dict[str, Any]]:
    """Serialise `attributes`. Keys and `kind` tags are literals of format 1, independent of Python names."""
    return [
        {
            "name": target.name,
            "boxes": target.boxes,
            "details": [_serialise_detail(detail) for detail in target.details],
            "has_others": target.has_others,
            "others": target.others,
        }
        for target in attributes
    ]


def deserialise_attributes(records: Sequence[dict[str, Any]]) -> list[TargetAttributes]:
    """Deserialise the output of `serialise_attributes`."""
    return [
        TargetAttributes(
            name=record["name"],
            boxes=tuple(Box(*box) for box in record["boxes"]),
            details=tuple(map(_deserialise_detail, record["details"])),
            has_others=record["has_others"],
            others=tuple(Box(*box) for box in record["others"]),
        )
        for record in records
    ]


def _serialise_detail(detail: Detail) -> dict[str, Any]:
    if isinstance(detail, Noun):
        return {"kind": "Noun", "value": detail.value}
    if isinstance(detail, Colour):
        return {"kind": "Colour", "value": detail.value, "noun": detail.noun}
    if isinstance(detail, PromptAnswer):
        return {"kind": "PromptAnswer", "value": detail.value, "prompt": detail.prompt, "is_text": detail.is_text}
    if isinstance(detail, Text):
        return {
            "kind": "Text",
            "value": detail.value,
            "surface": detail.surface,
            "chance": detail.chance,
            "user_prompts": detail.user_prompts,
            "scene_words": detail.scene_words,
        }
    raise TypeError(f"No serialisation is defined for {type(detail).__name__}.")


def _deserialise_detail(record: dict[str, Any]) -> Detail:
    match record["kind"]:
        case "Noun":
            return Noun(record["value"])
        case "Colour":
            return Colour(record["value"], record["noun"])
        case "PromptAnswer":
            return PromptAnswer(record["value"], record["prompt"], record["is_text"])
        case "Text":
            user_prompts, scene_words = tuple(record["user_prompts"]), tuple(record["scene_words"])
            return Text(record["value"], record["surface"], record["chance"], user_prompts, scene_words)
    raise InputError(f"A stored row has the unknown detail kind {record['kind']!r}; upgrade BCR Studio.")
