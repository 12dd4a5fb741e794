"""Clients' files, in one private temporary directory. Only the `results` subdirectory is served."""

import atexit
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from bcr_core import files
from bcr_core.errors import InputError
from bcr_core.images.io import downscale_image, load_image, recompress_jpeg

from ..queue.tasks import SourceImage

PREVIEW_SIDES = {"large": 2560, "medium": 1024, "small": 160}  # editor, cards, thumbnails
PREVIEW_QUALITY = 90
MAX_STEM_BYTES = 150
# Control and bidirectional characters, surrogates, and those that a file system or a URL reserves.
RESERVED_CHARACTERS = re.compile(r'[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\\/:*?"<>|%]')


class Storage:
    """The temporary directory. Gradio writes each upload to its own subdirectory of `root`."""

    def __init__(self, ttl_minutes: float) -> None:
        self.ttl_seconds = ttl_minutes * 60
        self.root = Path(tempfile.mkdtemp(prefix="bcr-studio-", dir=os.environ.get("GRADIO_TEMP_DIR"))).resolve()
        self.results_directory = self.root / "results"
        self.examples_directory = self.results_directory / "examples"  # never expires
        atexit.register(shutil.rmtree, self.root, ignore_errors=True)

    def create_result_path(self, name: str) -> Path:
        """Return a path for a result file `name` in a subdirectory with a random 128-bit name."""
        return self.results_directory / secrets.token_hex(16) / name

    def write_result(self, name: str, data: bytes) -> Path:
        """Write `data` to a new result file `name`, and return its path."""
        path = self.create_result_path(name)
        files.write_atomically(path, data)
        return path

    def resolve_upload(self, path: str) -> Path:
        """Return the client-supplied `path` resolved; raise `InputError` unless it is a Gradio upload."""
        upload_path = Path(path).resolve()
        if upload_path.parent.parent != self.root or not upload_path.is_file():
            raise InputError("The uploaded file was not found on the server; upload it again.")
        return upload_path

    def add_image(self, source_path: Path, name: str, max_pixels: int, is_example: bool = False) -> SourceImage:
        """Validate `source_path`, and copy it to a new directory together with metadata-free previews."""
        image = load_image(source_path, name, max_pixels)
        size = image.size
        image_id = f"example-{source_path.stem}" if is_example else secrets.token_hex(16)
        directory = (self.examples_directory if is_example else self.root / "images") / image_id
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source_path, directory / "original")
        for size_name, max_side in PREVIEW_SIDES.items():
            image = downscale_image(image, max_side)
            files.write_atomically(directory / size_name, recompress_jpeg(image, PREVIEW_QUALITY))
        return SourceImage(image_id, name, directory / "original", size, is_example, sanitize_stem(name))

    def delete_files(self, paths: Iterable[Path]) -> None:
        """Delete the parent directory of each path in `paths`."""
        for path in paths:
            shutil.rmtree(path.parent, ignore_errors=True)

    def delete_expired_files(self, in_use: Iterable[Path]) -> None:
        """Delete files older than `ttl_seconds`, except examples and those in the directory of a path in `in_use`."""
        retained_directories = {path.parent for path in in_use}
        for path in sorted(self.root.rglob("*"), reverse=True):
            if path.parent in retained_directories:
                continue
            with suppress(OSError):  # a non-empty directory, or a concurrently deleted file
                if (
                    path.is_relative_to(self.examples_directory)
                    or time.time() - path.stat().st_mtime <= self.ttl_seconds
                ):
                    continue
                if path.is_dir():
                    path.rmdir()
                else:
                    path.unlink()


def read_preview(image: SourceImage, size_name: str) -> bytes:
    """Return the JPEG preview of `image`; `size_name` is a key of `PREVIEW_SIDES`."""
    return (image.path.parent / size_name).read_bytes()


def sanitize_stem(file_name: str) -> str:
    """Return the stem of `file_name` without `RESERVED_CHARACTERS`, truncated to `MAX_STEM_BYTES`."""
    stem = RESERVED_CHARACTERS.sub("_", Path(file_name).stem).strip(". ")
    return stem.encode()[:MAX_STEM_BYTES].decode(errors="ignore") or "photo"
