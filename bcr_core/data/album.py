"""List the images in directories and files, each with the name that mirrors its location."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from bcr_core import files
from bcr_core.data.annotations import SkippedInput
from bcr_core.errors import InputError
from bcr_core.images.io import SIGNATURE, SUFFIXES

SYSTEM_FILES = ("thumbs.db", "desktop.ini")  # ignored, like names that start with a dot
TIFF_PREFIXES = (b"II", b"MM")  # raw camera files have them too, and would decode as their thumbnails
HEADER_BYTES = 1024


@dataclass
class Album:
    """The files under some paths."""

    images: dict[Path, str] = field(default_factory=dict)  # path -> output path, relative and without a suffix
    skips: list[SkippedInput] = field(default_factory=list)


def list_album(paths: Sequence[Path], excluded_directory: Path | None = None) -> Album:
    """Return the images in `paths`, recursively and sorted, without the subdirectory `excluded_directory`.

    The contents of a single directory are mirrored at the top level. Of several paths, each keeps its own name.
    """
    album = Album()
    for root in paths:
        if not os.path.exists(root):
            raise InputError(f"{root} does not exist; check the path.")
        prefix = PurePosixPath(Path(os.path.abspath(root)).name if len(paths) > 1 or not root.is_dir() else "")
        for path in _walk_files(root, excluded_directory):
            if cause := _get_skip_cause(path):
                album.skips.append(SkippedInput(str(path), cause, path))
                continue
            relative_path = prefix / path.relative_to(root).as_posix()
            album.images.setdefault(path, str(relative_path.with_name(relative_path.stem)))
    return album


def has_voc_files(directory: Path) -> bool:
    """Return whether an XML file under `directory` is a VOC annotation, rather than a camera's sidecar."""
    paths = (path for path in _walk_files(directory, None) if path.suffix.lower() == ".xml" and path.is_file())
    return any(b"<annotation" in _read_header(path).replace(b"\0", b"") for path in paths)


def _walk_files(path: Path, excluded_directory: Path | None) -> Iterator[Path]:
    """Yield `path`, or the entries under it. Unreadable directories and links to directories are yielded too."""
    if not path.is_dir() or not os.access(path, os.R_OK | os.X_OK):
        yield path
        return
    for child in sorted(path.iterdir()):
        is_excluded = excluded_directory is not None and files.is_same_file(child, excluded_directory)
        if not (is_excluded or child.name.startswith(".") or child.name.lower() in SYSTEM_FILES):
            yield from [child] if child.is_symlink() else _walk_files(child, excluded_directory)


def _get_skip_cause(path: Path) -> str | None:
    """Return why `path` is not an image to conceal, or None if it is one."""
    if path.is_dir():
        return "it is a link to a directory, or cannot be listed; pass it as its own path."
    if not path.is_file() or not os.access(path, os.R_OK):
        return "it is not a readable file."
    if path.suffix.lower() in SUFFIXES:
        return None
    header = _read_header(path)
    return None if SIGNATURE.match(header) and not header.startswith(TIFF_PREFIXES) else "it is not an image."


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEADER_BYTES)
