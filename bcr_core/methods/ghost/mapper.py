"""Mappers from an image embedding to a victim's visual tokens, and their file format."""

from pathlib import Path

import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from bcr_core import files
from bcr_core.errors import InputError
from bcr_core.methods.configs.ghost import PreprocessingConfig
from bcr_core.models.loading.hub import load_pretrained

HUB_FILE = "mapper.safetensors"
# Of a file without a "preprocessing" entry.
LEGACY_PREPROCESSING = PreprocessingConfig(side=336, resampling="BICUBIC", resizes_embedder_input=False)


class Mapper(nn.Module):
    """Maps embeddings [batch, embedding] to tokens [batch, token, width], for one embedder and one victim."""

    kind: str
    embedder: str
    victim: str
    preprocessing = PreprocessingConfig()

    def predict_near(self, embedding: Tensor, source_embedding: Tensor, source_tokens: Tensor) -> Tensor:
        """Return tokens [token, width] for `embedding` [embedding], given the source image's embedding and tokens."""
        return self(embedding[None])[0]

    def check_victim(self, victim: str) -> None:
        """Raise `InputError` unless the mapper was fitted for the model ID `victim`."""
        if victim != self.victim:
            raise InputError(
                f"The mapper maps from {self.embedder} to {self.victim}, not {victim}; change --model or --mapper."
            )


class MlpMapper(Mapper):
    """The published architecture: a four-layer MLP on the embedding concatenated with a learned vector per token."""

    kind = "mlp"

    def __init__(
        self, embedding_width: int, token_count: int, token_width: int, hidden_width: int, context_width: int
    ) -> None:
        super().__init__()
        self.context = nn.Parameter(torch.randn(token_count, context_width))
        self.first = nn.Linear(embedding_width + context_width, hidden_width)
        self.rest = nn.Sequential(
            nn.GELU(),
            nn.Linear(hidden_width, hidden_width),
            nn.GELU(),
            nn.Linear(hidden_width, hidden_width),
            nn.GELU(),
            nn.Linear(hidden_width, token_width),
        )

    @staticmethod
    def from_tensors(tensors: dict[str, Tensor]) -> "MlpMapper":
        """Return the mapper with the state dict `tensors`, whose shapes give its sizes."""
        token_count, context_width = tensors["context"].shape
        hidden_width, input_width = tensors["first.weight"].shape
        mapper = MlpMapper(
            input_width - context_width, token_count, len(tensors["rest.5.bias"]), hidden_width, context_width
        )
        mapper.load_state_dict(tensors)
        return mapper

    def forward(self, embeddings: Tensor) -> Tensor:
        """Return tokens [batch, token, width] for `embeddings` [batch, embedding]."""
        # Equals the first layer on the concatenated input, without a product for each (image, token) pair.
        embedding_weight, context_weight = self.first.weight.split([embeddings.shape[1], self.context.shape[1]], 1)
        embedding_term = embeddings @ embedding_weight.T
        context_term = self.context @ context_weight.T
        return self.rest(embedding_term[:, None] + context_term + self.first.bias)


class RidgeMapper(Mapper):
    """A low-rank linear map, which the search applies as a correction to the source image's tokens."""

    kind = "ridge"

    def __init__(self, centre: Tensor, weights: Tensor, mean: Tensor, examples: Tensor) -> None:
        super().__init__()
        self.centre = nn.Buffer(centre)  # [embedding]: the mean embedding
        self.weights = nn.Buffer(weights)  # [embedding, rank]
        self.mean = nn.Buffer(mean)  # [token, width]: the mean tokens
        self.examples = nn.Buffer(examples)  # [rank, token, width]: the basis of token differences

    def map_difference(self, difference: Tensor) -> Tensor:
        """Return the token difference [..., token, width] for an embedding `difference` [..., embedding]."""
        coefficients = (difference @ self.weights).to(self.examples.dtype)
        return torch.tensordot(coefficients, self.examples, 1).float()

    def forward(self, embeddings: Tensor) -> Tensor:
        """Return tokens [batch, token, width] for `embeddings` [batch, embedding]."""
        return self.mean + self.map_difference(embeddings - self.centre)

    def predict_near(self, embedding: Tensor, source_embedding: Tensor, source_tokens: Tensor) -> Tensor:
        """Return tokens [token, width] that equal `source_tokens` when `embedding` equals `source_embedding`."""
        return source_tokens + self.map_difference(embedding - source_embedding)


def write_tensors(path: Path, tensors: dict[str, Tensor], overwrite: bool = True, **metadata: str) -> None:
    """Write `tensors` and `metadata` to a safetensors file atomically."""
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    files.write_atomically(path, save(stored, {"format": str(files.FORMAT_VERSION), **metadata}), overwrite)


def save_mapper(mapper: Mapper, path: Path, overwrite: bool = True, **metadata: str) -> None:
    """Write the weights of `mapper`, with its kind, embedder, victim, preprocessing and any further `metadata`."""
    metadata |= {
        "kind": mapper.kind,
        "embedder": mapper.embedder,
        "victim": mapper.victim,
        "preprocessing": mapper.preprocessing.model_dump_json(),
    }
    write_tensors(path, mapper.state_dict(), overwrite, **metadata)


def resolve_mapper_path(source: str) -> Path:
    """Return the local path of `source`: a file, or a Hub repository that contains mapper.safetensors."""
    from huggingface_hub import hf_hub_download

    if Path(source).is_file():
        return Path(source)
    return Path(load_pretrained(source, lambda **hub_options: hf_hub_download(source, HUB_FILE, **hub_options)))


def load_mapper(source: str) -> Mapper:
    """Return the frozen mapper in `source`, a file or a Hub repository, on the CPU."""
    path = resolve_mapper_path(source)
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            files.check_format(metadata["format"], path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        mapper: Mapper = RidgeMapper(**tensors) if metadata["kind"] == "ridge" else MlpMapper.from_tensors(tensors)
        mapper.embedder = metadata["embedder"]
        mapper.victim = metadata["victim"]
        preprocessing = metadata.get("preprocessing", LEGACY_PREPROCESSING.model_dump_json())
        mapper.preprocessing = PreprocessingConfig.model_validate_json(preprocessing)
    except (SafetensorError, KeyError, TypeError, RuntimeError, ValidationError) as error:
        raise InputError(f"{source} is not a mapper; create one with `bcr ghost fit`.") from error
    return mapper.requires_grad_(False)
