"""The per-user directory that holds a batch's full rows and resume state.

The output directory contains only a random ID, so it can be moved and reveals nothing about the private directory.
"""

import os
import re
import shutil
import uuid
from pathlib import Path

from filelock import FileLock
from platformdirs import user_state_path

from bcr_core import files
from bcr_core.errors import InputError

ID_FILE = ".bcr-batch-id"  # in the output directory
OWNER_FILE = "output-directory.txt"  # in the private directory: the output directory's last known path


def create_state_directory(name: str, output_directory: Path | None = None) -> Path:
    """Return the user's private directory `name`, creating it if needed. It must lie outside `output_directory`."""
    directory = user_state_path("bcr-studio", appauthor=False) / name
    if output_directory and directory.resolve().is_relative_to(output_directory):
        raise InputError(f"--out {output_directory} contains the private directory {directory}; pass another --out.")
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory


def open_private_directory(output_directory: Path) -> Path:
    """Return the private directory of `output_directory`, creating it if needed.

    A moved output directory keeps its private directory. A copied one gets a copy of it, under a new ID.
    """
    output_directory = output_directory.resolve()
    root = create_state_directory("batches", output_directory)
    with FileLock(root / ".lock"):
        stored_id = read_batch_id(output_directory)
        batch_id = stored_id or uuid.uuid4().hex
        if _has_other_owner(root / batch_id, output_directory):
            original_directory, batch_id = root / batch_id, uuid.uuid4().hex
            shutil.copytree(original_directory, root / batch_id, ignore=shutil.ignore_patterns(".*"))
        directory = root / batch_id
        directory.mkdir(mode=0o700, exist_ok=True)
        files.write_atomically(directory / OWNER_FILE, os.fsencode(output_directory))
        if batch_id != stored_id:
            files.write_atomically(output_directory / ID_FILE, batch_id + "\n")
    return directory


def read_batch_id(output_directory: Path) -> str | None:
    """Return the ID stored in `output_directory`, or None if it is missing or malformed."""
    path = output_directory / ID_FILE
    batch_id = path.read_text(errors="replace").strip() if os.path.isfile(path) else ""
    return batch_id if re.fullmatch(r"[0-9a-f]{32}", batch_id) else None


def _has_other_owner(private_directory: Path, output_directory: Path) -> bool:
    """Return whether a directory other than `output_directory` still uses `private_directory`."""
    owner_file = private_directory / OWNER_FILE
    if not owner_file.is_file():
        return False
    owner = Path(os.fsdecode(owner_file.read_bytes()))
    return read_batch_id(owner) == private_directory.name and not files.is_same_file(owner, output_directory)
