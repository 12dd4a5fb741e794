"""Atomic file writes, file names and hashes."""

import hashlib
import itertools
import json
import os
import re
import unicodedata
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bcr_core.errors import InputError

FORMAT_VERSION = 1  # of stored results, runs and mappers
MAX_NAME_BYTES = 255  # the limit of common file systems on one path component


def check_output_path(path: Path, overwrite: bool) -> None:
    """Raise `InputError` if `path` is not writable, or exists and `overwrite` is false."""
    if path.is_dir():
        raise InputError(f"{path} is a directory; pass a file name.")
    if os.path.lexists(path) and not overwrite:
        raise _build_exists_error(path)
    parent = next(directory for directory in path.absolute().parents if directory.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"{parent} is not a writable directory; choose another output path.")


def write_atomically(path: Path, data: bytes | str | Iterable[str], overwrite: bool = True) -> None:
    """Write `data` to `path` atomically. Raise `InputError` if `path` exists at commit time and not `overwrite`."""
    parts = [data] if isinstance(data, bytes | str) else data
    with open_atomically(path, overwrite) as temporary_path, temporary_path.open("wb") as file:
        for part in parts:
            file.write(part.encode(errors="backslashreplace") if isinstance(part, str) else part)


@contextmanager
def open_atomically(path: Path, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
        if overwrite:
            temporary_path.replace(path)
        else:
            _link_exclusively(temporary_path, path)
    except FileExistsError as error:
        raise _build_exists_error(path) from error
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def _link_exclusively(temporary_path: Path, path: Path) -> None:
    """Atomically link `temporary_path` to `path`. Raise `FileExistsError` if `path` exists."""
    try:
        os.link(temporary_path, path)
    except OSError:  # `path` exists, or the file system (FAT, SMB) has no hard links
        path.touch(exist_ok=False)
        temporary_path.replace(path)


def _build_exists_error(path: Path) -> InputError:
    return InputError(f"{path} already exists; choose another name or pass --overwrite.")


def get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the (device, inode) of `path`, following symlinks, or None if it does not exist."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def is_same_file(a: Path, b: Path) -> bool:
    """Return whether `a` and `b` resolve to the same existing file."""
    return get_file_id(a) is not None and get_file_id(a) == get_file_id(b)


def casefold_name(name: str) -> str:
    """Return `name` normalised for case-insensitive comparison, as on macOS and Windows."""
    return unicodedata.normalize("NFC", name).casefold()


def fit_name(stem: str, suffix: str) -> str:
    """Return `stem + suffix`, with `stem` truncated between characters so that it fits `MAX_NAME_BYTES`."""
    stem = stem[:MAX_NAME_BYTES]
    while stem and len(os.fsencode(stem + suffix)) > MAX_NAME_BYTES:
        stem = stem[:-1]
    return stem + suffix


def find_unused_name(stem: str, suffix: str, is_taken: Callable[[str], bool]) -> str:
    """Return the first of STEM, STEM-2, STEM-3 and so on, with `suffix`, for which `is_taken` is false."""
    names = (fit_name(stem, f"-{number}{suffix}" if number > 1 else suffix) for number in itertools.count(1))
    return next(name for name in names if not is_taken(name))


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` atomically, as indented JSON."""
    write_atomically(path, json.dumps(value, indent=1) + "\n")


def read_json(path: Path) -> Any:
    """Return the parsed JSON of `path`. Raise `InputError` if it is invalid."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}); repair or replace it.") from error


def check_format(version: object, path: Path) -> None:
    """Raise `InputError` unless `version`, read from `path`, is `FORMAT_VERSION`."""
    if str(version) != str(FORMAT_VERSION):
        raise InputError(f"{path} has format {version}, and this release reads {FORMAT_VERSION}; upgrade BCR Studio.")


def hash_values(*parts: Any) -> str:
    """Return the first 20 hex digits of the SHA-256 of `parts`, serialised as JSON."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:20]


def slugify_text(text: str) -> str:
    """Return `text` with each run of characters that are unsafe in a file name replaced by a hyphen."""
    return re.sub(r"[^\w-]+", "-", text).strip("-")


def hash_file(path: Path) -> str:
    """Return the SHA-256 hex digest of the contents of `path`."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}; check the path.") from error
