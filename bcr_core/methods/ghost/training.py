"""Training an `MlpMapper` as published, with a checkpoint after each epoch."""

import math
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from bcr_core.events import EventGenerator, Step
from bcr_core.files import hash_values
from bcr_core.methods.configs.ghost import MapperConfig
from bcr_core.methods.ghost.mapper import MlpMapper, write_tensors
from bcr_core.methods.ghost.pairs import load_pairs
from bcr_core.models.loading import hardware


def train_mlp(pairs: Sequence[Path], hidden_width: int, config: MapperConfig) -> EventGenerator[MlpMapper]:
    """Return a mapper trained with AdamW on a cosine schedule. Resumes from a checkpoint in the pairs' directory."""
    device = hardware.get_device()
    mapper = _initialise_mapper(pairs[0], hidden_width, config).to(device)
    optimiser = torch.optim.AdamW(mapper.parameters(), config.mlp.lr, weight_decay=config.mlp.weight_decay)
    key = hash_values([pair.name for pair in pairs], hidden_width, config.model_dump())
    checkpoint = pairs[0].with_name(f"training-{key}.safetensors")
    completed_epochs = _restore_checkpoint(checkpoint, mapper, optimiser) if checkpoint.exists() else 0
    steps_per_epoch = math.ceil(len(pairs) / config.batch_size)
    steps = steps_per_epoch * config.mlp.epochs
    start_time = time.perf_counter()
    for epoch in range(completed_epochs, config.mlp.epochs):
        order = torch.randperm(len(pairs), generator=torch.Generator().manual_seed(config.seed + epoch))
        for step, indices in enumerate(order.split(config.batch_size), epoch * steps_per_epoch):
            optimiser.param_groups[0]["lr"] = config.mlp.lr * (1 + math.cos(math.pi * step / steps)) / 2
            embeddings, tokens = load_pairs([pairs[index] for index in indices])
            with torch.enable_grad():
                loss = F.mse_loss(mapper(embeddings.to(device)), tokens.to(device).float())
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            yield Step("mapper", step + 1, steps, {"error": loss.item()}, time.perf_counter() - start_time)
        _save_checkpoint(checkpoint, mapper, optimiser, epoch + 1)
    return mapper


def _initialise_mapper(pair: Path, hidden_width: int, config: MapperConfig) -> MlpMapper:
    (embedding,), (tokens,) = load_pairs([pair])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.seed)
        return MlpMapper(len(embedding), len(tokens), tokens.shape[1], hidden_width, config.mlp.context_width)


def _save_checkpoint(checkpoint: Path, mapper: MlpMapper, optimiser: torch.optim.Optimizer, epochs: int) -> None:
    state = optimiser.state_dict()["state"]
    moments = {f"adam {index} {name}": value for index in state for name, value in state[index].items()}
    write_tensors(checkpoint, {**mapper.state_dict(), **moments, "epochs": torch.tensor(epochs)})


def _restore_checkpoint(checkpoint: Path, mapper: MlpMapper, optimiser: torch.optim.Optimizer) -> int:
    """Load the state that `_save_checkpoint` wrote, and return the number of completed epochs."""
    tensors = load_file(checkpoint)
    mapper.load_state_dict({name: tensors[name] for name in mapper.state_dict()})
    state = optimiser.state_dict()
    for key, value in tensors.items():
        if key.startswith("adam "):
            _, index, name = key.split()
            state["state"].setdefault(int(index), {})[name] = value
    optimiser.load_state_dict(state)
    return int(tensors["epochs"])
