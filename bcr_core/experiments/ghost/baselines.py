"""Diffusion outputs without the search: the baselines for GHOST's FID."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from PIL import Image

from bcr_core import files
from bcr_core.events import EventGenerator
from bcr_core.images import io as image_io
from bcr_core.methods.ghost import decoder
from bcr_core.methods.ghost.encoding import encode_embedding
from bcr_core.methods.ghost.mapper import Mapper
from bcr_core.methods.ghost.settings import GhostSettings
from bcr_core.models.encoders.embedder import load_embedder
from bcr_core.runs.runner import RowTask, RunOutcome, run_tasks
from bcr_core.runs.store import Row, Store

PLAIN_DIFFUSION = "plain Stable Diffusion"
PLAIN_UNCLIP = "plain unCLIP"
BASELINES = (PLAIN_DIFFUSION, PLAIN_UNCLIP)


@dataclass
class Baselines:
    """Generates both baselines with GHOST's seed, diffusion config and preprocessing."""

    store: Store
    diffusion_repo: str
    settings: GhostSettings
    mapper: Mapper

    def generate_images(self, source_paths: Iterable[Path]) -> EventGenerator[RunOutcome]:
        """Generate each baseline for each of `source_paths`, and return the run's outcome."""
        paths = list(dict.fromkeys(source_paths))
        tasks = [
            RowTask(
                self._get_row_key(baseline, path),
                f"{baseline} of {path.name}",
                partial(self._build_row, baseline, path),
            )
            for baseline in BASELINES
            for path in paths
        ]
        return (yield from run_tasks(self.store, tasks))

    def get_image_paths(self, baseline: str, source_paths: Iterable[Path]) -> list[Path]:
        """Return the files that `generate_images` wrote for `baseline` and `source_paths`."""
        rows = (self.store.get_row(self._get_row_key(baseline, path), Row) for path in source_paths)
        return [self.store.directory / row.picture for row in rows if row and row.picture]

    def _get_row_key(self, baseline: str, path: Path) -> str:
        config = self.settings.ghost.model_dump(include={"decoder", "diffusion"})
        encoding = self.mapper.embedder, self.mapper.preprocessing.model_dump()
        return files.hash_values(
            files.hash_file(path), baseline, self.diffusion_repo, config, encoding, self.settings.seed
        )

    def _build_row(self, baseline: str, path: Path) -> EventGenerator[Row]:
        output_image = yield from self._generate_image(baseline, image_io.load_image(path))
        file_name = files.fit_name(path.stem, f"-{self._get_row_key(baseline, path)[:8]}.png")
        relative_path = f"pictures/{files.slugify_text(baseline)}/{file_name}"
        files.write_atomically(self.store.directory / relative_path, image_io.encode_image(output_image))
        return Row(picture=relative_path)

    def _generate_image(self, baseline: str, image: Image.Image) -> EventGenerator[Image.Image]:
        config, seed = self.settings.ghost, self.settings.seed
        if baseline == PLAIN_DIFFUSION:
            return decoder.run_diffusion_baseline(self.diffusion_repo, image, seed, config.diffusion)
        embedding = encode_embedding(load_embedder(self.mapper.embedder), image, self.mapper.preprocessing)
        (output_image,) = yield from decoder.decode_embedding(
            decoder.load_pipeline(config.decoder), embedding, image, 1, seed, config.diffusion
        )
        return output_image
