"""Training images for a mapper: a directory, or a public sample of COCO on the Hub."""

import random
import shutil
from pathlib import Path

from bcr_core.errors import InputError
from bcr_core.images.io import SUFFIXES
from bcr_core.models.loading.hub import load_pretrained

COCO_SAMPLE = "coco-sample"
SAMPLE_REPO = "nlphuji/mscoco_2014_5k_test_image_text_retrieval"
SAMPLE_FILE = "images_mscoco_2014_5k_test.zip"
MIN_IMAGES = 10


def list_images(source: str, limit: int | None, seed: int) -> list[Path]:
    """Return at most `limit` image paths from `source`, a directory or `COCO_SAMPLE`, shuffled with `seed`."""
    directory = _download_coco_sample() if source == COCO_SAMPLE else Path(source).expanduser()
    if not source or not directory.is_dir():
        raise InputError(f"Directory {source!r} does not exist; pass a directory of images, or {COCO_SAMPLE}.")
    visible_paths = (path for path in directory.rglob("*") if not path.name.startswith("."))
    images = sorted(path for path in visible_paths if path.suffix.lower() in SUFFIXES)
    random.Random(seed).shuffle(images)
    images = images[:limit]
    if len(images) < MIN_IMAGES:
        raise InputError(f"Found {len(images)} images; a mapper needs at least {MIN_IMAGES}, and preferably hundreds.")
    return images


def _download_coco_sample() -> Path:
    from huggingface_hub import cached_assets_path, hf_hub_download

    def download_archive(**hub_options: bool) -> str:
        return hf_hub_download(SAMPLE_REPO, SAMPLE_FILE, repo_type="dataset", **hub_options)  # type: ignore[call-overload]

    directory = cached_assets_path("bcr-studio", COCO_SAMPLE)
    if not (directory / "photos").is_dir():
        archive = load_pretrained(SAMPLE_REPO, download_archive, "a directory of your own images")
        shutil.unpack_archive(archive, directory / "unpacking", "zip")
        (directory / "unpacking").rename(directory / "photos")
    return directory / "photos"
