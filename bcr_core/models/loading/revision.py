"""Revision identifiers of checkpoints."""

from functools import cache
from pathlib import Path

from bcr_core import files
from bcr_core.errors import ModelError
from bcr_core.models.loading.hub import fetch_config_path

CHECKPOINT_FILES = ("*.safetensors", "*config.json", "tokenizer*", "chat_template*")

FileFingerprint = tuple[Path, int, int, int]  # path, size, mtime, ctime


def get_file_fingerprints(repo: str) -> tuple[FileFingerprint, ...]:
    """Return a fingerprint of each checkpoint file in the local directory `repo`; empty for a Hub ID."""
    paths = {path for pattern in CHECKPOINT_FILES for path in Path(repo).glob(pattern) if path.is_file()}
    stats = [(path.absolute(), path.stat()) for path in sorted(paths)]
    return tuple((path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats)


def get_revision(repo: str) -> str:
    """Return a content hash if `repo` is a local directory, otherwise the Hub commit that would be loaded."""
    if fingerprints := get_file_fingerprints(repo):
        return files.hash_values([(fingerprint[0].name, _hash_file(fingerprint)) for fingerprint in fingerprints])
    try:
        return fetch_config_path(repo).parent.name  # the snapshot directory is named after the commit
    except ModelError:
        return "unknown"  # loading will raise the underlying error


@cache
def _hash_file(fingerprint: FileFingerprint) -> str:
    return files.hash_file(fingerprint[0])
