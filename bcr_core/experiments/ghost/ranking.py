"""Selecting GHOST's base images: for each class, the images without it that are most similar to its name."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

import torch
import torch.nn.functional as F

from bcr_core import files
from bcr_core.data.annotations import AnnotatedImage
from bcr_core.errors import InputError
from bcr_core.events import EventGenerator
from bcr_core.images.io import load_image
from bcr_core.models.encoders.embedder import load_embedder
from bcr_core.models.loading.revision import get_revision
from bcr_core.runs.runner import RowTask, RunOutcome, run_tasks
from bcr_core.runs.store import Row, Store


class SimilarityRow(Row):
    """An image's cosine similarity to each class."""

    closeness: list[float]


class Ranking:
    """Scores every image against every class."""

    def __init__(self, images: Sequence[AnnotatedImage], classes: Sequence[str], embedder: str, store: Store) -> None:
        self.images = images
        self.classes = classes
        self.embedder = embedder
        self.store = store
        self.similarities: dict[Path, list[float]] = {}  # by path, for each readable image

    def compute_similarities(self) -> EventGenerator[RunOutcome]:
        """Populate `similarities`, and return the run's outcome."""
        load_embedder(self.embedder)  # first, so that its revision is known
        setup = self.embedder, get_revision(self.embedder), self.classes
        tasks = {}
        unreadable = RunOutcome()
        for image in self.images:
            try:
                key = files.hash_values(files.hash_file(image.path), setup)
            except InputError as error:
                unreadable.skipped.append(f"{image.location}: {error}")
            else:
                tasks[image.path] = RowTask(key, image.location, partial(self._build_row, image.path))
        outcome = yield from run_tasks(self.store, list(tasks.values()), activity="Ranking images")
        for path, task in tasks.items():
            if row := self.store.get_row(task.key, SimilarityRow):
                self.similarities[path] = row.closeness
        return unreadable + outcome

    def get_most_similar(self, name: str, count: int) -> list[Path]:
        """Return the paths of the `count` images without the class `name` that are most similar to it."""
        index = self.classes.index(name)
        negative_paths = [
            image.path for image in self.images if image.path in self.similarities and name not in image.objects
        ]
        return sorted(negative_paths, key=lambda path: self.similarities[path][index], reverse=True)[:count]

    @cached_property
    def _text_embeddings(self) -> torch.Tensor:
        """The mean text embedding of each class, [class, width]."""
        embedder = load_embedder(self.embedder)
        return torch.stack([embedder.embed_name(name).mean(0) for name in self.classes])

    def _build_row(self, path: Path) -> EventGenerator[Row]:
        yield from ()
        embedding = load_embedder(self.embedder).embed_image(load_image(path))
        return SimilarityRow(closeness=(self._text_embeddings @ F.normalize(embedding, dim=0)).tolist())
