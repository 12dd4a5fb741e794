"""The example images and their precomputed results."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bcr_core import files
from bcr_core.events import Step
from bcr_core.images.boxes import Box
from bcr_core.images.io import MAX_PIXELS
from bcr_core.images.regions import Target
from bcr_core.methods.settings import MethodOptions, parse_settings
from bcr_core.models.loading.catalogue import CATALOGUE, SMALLEST_MODEL
from bcr_core.pipelines.result import Result

from ..hosting.storage import Storage
from ..queue.tasks import Card, CompareTask, SourceImage
from .rendering import get_data_directory

EXAMPLES_DIRECTORY = get_data_directory("gallery", "assets/examples")
MODEL = CATALOGUE[SMALLEST_MODEL]


@dataclass(frozen=True)
class StoredExample:
    """An image available to every client, with its target and its precomputed cards by method."""

    image: SourceImage
    target: Target
    cards: dict[str, Card]


def load_examples(storage: Storage) -> list[StoredExample]:
    """Return the examples, after copying their files into `storage`."""
    examples = []
    for source_path, target in list_example_sources():
        image = storage.add_image(source_path, source_path.name, MAX_PIXELS, is_example=True)
        cards = [
            _load_stored_card(storage, source_path, target, record)
            for record in files.read_json(get_index_path(source_path))
        ]
        examples.append(StoredExample(image, target, {card.method: card for card in cards}))
    return examples


def list_example_sources() -> list[tuple[Path, Target]]:
    """Return each example's image path and target from examples.json."""
    return [
        (EXAMPLES_DIRECTORY / row["photo"], Target(row["object"], tuple(Box(*box) for box in row["boxes"])))
        for row in files.read_json(EXAMPLES_DIRECTORY / "examples.json")
    ]


def build_example_task(target: Target, methods: tuple[str, ...], reach: str, layers: str | None = None) -> CompareTask:
    """Return the task that produces an example's cards."""
    runs = tuple(parse_settings(MODEL, method, MethodOptions(reach=reach, layers=layers)) for method in methods)
    return CompareTask(MODEL, (target,), runs, shortened=True)


def _load_stored_card(storage: Storage, source_path: Path, target: Target, record: dict[str, Any]) -> Card:
    result = Result.from_dict(record["result"], b"")
    result_path = get_result_path(source_path, result.method)
    path = storage.examples_directory / result_path.stem / result_path.name
    files.write_atomically(path, result_path.read_bytes())
    curve = tuple(Step(**step) for step in record["steps"])
    task = build_example_task(target, (result.method,), result.reach, record.get("layers"))
    return Card(
        result_path.stem, task, result, path, files.hash_file(path), curve, origin=0, submitted_task=task, stored=True
    )


def get_index_path(source_path: Path) -> Path:
    """Return the path of the JSON file with the example's results and steps."""
    return EXAMPLES_DIRECTORY / "stored" / f"{source_path.stem}.json"


def get_result_path(source_path: Path, method: str) -> Path:
    """Return the path of the example's output image for `method`."""
    return EXAMPLES_DIRECTORY / "stored" / f"{source_path.stem}-{method}.png"
