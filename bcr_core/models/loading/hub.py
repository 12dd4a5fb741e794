"""Model loading from the local Hub cache, with a download as the fallback."""

import errno
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError

from bcr_core import files
from bcr_core.errors import InputError, LoadError, is_out_of_memory

T = TypeVar("T")


def load_pretrained(repo: str, load: Callable[..., T], alternative: str | None = None, name: str | None = None) -> T:
    """Return `load(local_files_only=...)`, trying the cache first so that a cached model makes no request.

    Errors other than `InputError` and out-of-memory become a `LoadError` that names `name` and suggests `alternative`.
    """
    try:
        with suppress(OSError, ValueError, TypeError, AttributeError):  # how the libraries fail on a partial cache
            return load(local_files_only=True)
        return load(local_files_only=False)
    except Exception as error:
        if isinstance(error, InputError | LoadError) or is_out_of_memory(error):
            raise
        raise LoadError(_format_load_error(repo, name or repo, error, alternative)) from error


def _format_load_error(repo: str, name: str, error: Exception, alternative: str | None) -> str:
    from huggingface_hub.errors import GatedRepoError

    is_directory = Path(repo).is_dir()
    if isinstance(error, SafetensorError):
        fix = "copy them again" if is_directory else f"delete {_get_cache_directory(repo)} to fetch them again"
        return f"The weights of {name} are truncated or corrupt; {fix}."
    if getattr(error, "errno", None) == errno.ENOSPC:
        return f"The disk became full while downloading {name}; free some space and try again."
    if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
        return f"{name} is gated; accept its licence at https://huggingface.co/{repo} and set HF_TOKEN."
    check = "that it has complete safetensors weights and its processor" if is_directory else "the name and the network"
    suggestion = f", or use {alternative}" if alternative else ""
    return f"Cannot fetch or open {name} ({type(error).__name__}); check {check}{suggestion}."


def fetch_config_path(repo: str, alternative: str | None = None) -> Path:
    """Return the cached path of config.json in the Hub repository `repo`, downloading it if necessary."""
    from huggingface_hub import hf_hub_download

    return Path(
        load_pretrained(repo, lambda **hub_options: hf_hub_download(repo, "config.json", **hub_options), alternative)
    )


def is_cached(repo: str) -> bool:
    """Return whether `repo` is a local directory or has all its safetensors weights in the Hub cache."""
    from huggingface_hub import try_to_load_from_cache

    if Path(repo).is_dir() or isinstance(try_to_load_from_cache(repo, "model.safetensors"), str):
        return True
    index = try_to_load_from_cache(repo, "model.safetensors.index.json")
    if not isinstance(index, str):
        return False
    shards = set(files.read_json(Path(index))["weight_map"].values())
    return all(Path(index).with_name(shard).exists() for shard in shards)


def get_cached_gb(repo: str) -> float:
    """Return the size in GB of `repo` in the Hub cache, including incomplete downloads."""
    try:
        return sum(blob.stat().st_size for blob in (_get_cache_directory(repo) / "blobs").glob("*")) / 1e9
    except FileNotFoundError:  # a finished download was renamed meanwhile
        return get_cached_gb(repo)


def _get_cache_directory(repo: str) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE, "models--" + repo.replace("/", "--"))
