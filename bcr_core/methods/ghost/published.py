"""Downloading and loading the mappers that GHOST's authors publish (github.com/sudoparsa/GHOST)."""

import pickle
import re
from pathlib import Path

import torch

from bcr_core.errors import InputError, LoadError
from bcr_core.methods.configs.ghost import PreprocessingConfig
from bcr_core.methods.ghost.mapper import MlpMapper
from bcr_core.methods.ghost.settings import PUBLISHED_EMBEDDER, PUBLISHED_PATTERNS, PUBLISHED_REPO
from bcr_core.models.loading.hub import load_pretrained

PUBLISHED_PREPROCESSING = PreprocessingConfig(side=336, resampling="LANCZOS", resizes_embedder_input=True)


def fetch_published_mapper(victim: str) -> Path:
    """Return the cached path of the published mapper for the model ID `victim`, downloading it if necessary."""
    from huggingface_hub import snapshot_download

    pattern = PUBLISHED_PATTERNS[victim]

    def download_mapper(local_files_only: bool) -> Path:
        directory = snapshot_download(
            PUBLISHED_REPO, repo_type="dataset", allow_patterns=pattern, local_files_only=local_files_only
        )
        paths = list(Path(directory).glob(pattern))
        if len(paths) == 1:
            return paths[0]
        if local_files_only:
            raise FileNotFoundError(pattern)  # `load_pretrained` then tries the Hub
        raise LoadError(
            f"The dataset {PUBLISHED_REPO} has {len(paths)} files that match {pattern}, and 1 was expected; "
            "pass a file with --mapper, or run `bcr ghost fit`."
        )

    return load_pretrained(PUBLISHED_REPO, download_mapper, "a mapper from `bcr ghost fit`")


def load_published_mapper(path: Path, victim: str) -> MlpMapper:
    """Return the frozen mapper in `path`, a state dict of the authors' `TokenMLP`, on the CPU.

    The file names no models, so the mapper is assigned to `victim`; the search validates its output shape.
    """
    try:
        state_dict = torch.load(path, map_location="cpu", weights_only=True)
        tensors = {_convert_key(key): tensor for key, tensor in state_dict.items()}
        (tensors["context"],) = tensors.pop("token_emb")  # [1, token, context] -> [token, context]
        mapper = MlpMapper.from_tensors(tensors)
    except (pickle.UnpicklingError, EOFError, OSError, AttributeError, LookupError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{path} is not a state dict of GHOST's published mapper; download it again, or run `bcr ghost fit`."
        ) from error
    mapper.embedder = PUBLISHED_EMBEDDER
    mapper.victim = victim
    mapper.preprocessing = PUBLISHED_PREPROCESSING
    return mapper.requires_grad_(False)


def _convert_key(key: str) -> str:
    """Return the `MlpMapper` name of a parameter: "mlp.0" is `first`, and "mlp.N" is `rest[N - 1]`."""
    return re.sub(r"^mlp\.(\d+)", lambda match: f"rest.{int(match[1]) - 1}" if int(match[1]) else "first", key)
