import pytest
import torch
from torch import nn

from bcr_core.errors import InputError, LoadError
from bcr_core.events import run_to_completion
from bcr_core.methods.ghost.published import fetch_published_mapper, load_published_mapper
from bcr_core.methods.ghost.search import search_embedding
from bcr_core.methods.ghost.settings import PUBLISHED_EMBEDDER, find_mapper, get_mapper_path, parse_ghost_settings
from bcr_core.models.encoders.embedder import load_embedder
from bcr_core.models.loading.catalogue import find_model
from bcr_core.pipelines import ghost_setup
from tests.conftest import make_image

FILE_NAMES = {
    "qwen2.5-vl-7b": "qwen_bs=32_lr=0_0002_epochs=10_context_dim=4096_hidden_dim=2048.pt",
    "llava-1.6-7b": "deep_llava_bs=64_lr=0_0002_epochs=10_context_dim=4096_hidden_dim=1024.pt",
}
TOKEN_COUNTS = {"qwen2.5-vl-7b": 144, "llava-1.6-7b": 1176}  # the authors'


def save_published_layout(path, token_count, token_width):
    """Write a state dict in the authors' layout, for 16-d embeddings, and return the module."""
    module = nn.Module()
    module.token_emb = nn.Parameter(torch.randn(1, token_count, 7))
    hidden_layers = [layer for width in (16 + 7, 6, 6) for layer in (nn.Linear(width, 6), nn.GELU())]
    module.mlp = nn.Sequential(*hidden_layers, nn.Linear(6, token_width))
    torch.save(module.state_dict(), path)
    return module


@pytest.fixture
def hub_directory(tmp_path, monkeypatch):
    """Mock the dataset's snapshot with an empty directory, and hide any locally fitted mapper."""
    monkeypatch.setenv("BCR_HOME", str(tmp_path))
    monkeypatch.delenv("BCR_MAPPER", raising=False)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: str(tmp_path))
    (tmp_path / "projectors").mkdir()
    return tmp_path / "projectors"


def test_published_mapper_predicts_tokens_directly(tmp_path):
    module = save_published_layout(tmp_path / "m.pt", 4, 5)
    embedding = torch.randn(16)
    expected = module.mlp(torch.cat([embedding.expand(4, 16), module.token_emb[0]], -1))
    mapper = load_published_mapper(tmp_path / "m.pt", "victim")
    torch.testing.assert_close(mapper.predict_near(embedding, embedding, torch.ones(4, 5)), expected)


def test_load_rejects_pickled_objects_and_corrupt_files(tmp_path):
    path = tmp_path / "m.pt"
    module = save_published_layout(path, 4, 5)
    valid_bytes = path.read_bytes()
    for value in (module, torch.ones(1), {"weight": torch.ones(1)}):  # `module` loads only with weights_only=False
        torch.save(value, path)
        with pytest.raises(InputError, match="not a state dict") as error:
            load_published_mapper(path, "victim")
        assert ("Weights only load failed" in str(error.value.__cause__)) == (value is module)
    for data in (b"", b"text", valid_bytes[:100], valid_bytes[:-100]):
        path.write_bytes(data)
        with pytest.raises(InputError, match="not a state dict"):
            load_published_mapper(path, "victim")


def test_find_mapper_prefers_fitted_to_published(hub_directory):
    spec = find_model("qwen2.5-vl-7b")
    assert find_mapper(spec) == "published"
    get_mapper_path(spec).parent.mkdir()
    get_mapper_path(spec).touch()
    assert (find_mapper(spec), find_mapper(spec, "published")) == (str(get_mapper_path(spec)), "published")
    assert find_mapper(find_model("llava-1.5-7b")) is None
    with pytest.raises(InputError, match="No mapper is published for llava-1.5-7b"):
        find_mapper(find_model("llava-1.5-7b"), "published")
    with pytest.raises(InputError, match="does not exist"):
        find_mapper(spec, "missing/mapper.pt")


def test_fetch_selects_file_of_victim(hub_directory):
    with pytest.raises(LoadError, match="has 0 files"):
        fetch_published_mapper("qwen2.5-vl-7b")
    for name in FILE_NAMES.values():
        (hub_directory / name).touch()
    assert {victim: fetch_published_mapper(victim).name for victim in FILE_NAMES} == FILE_NAMES


@pytest.mark.parametrize("victim", FILE_NAMES)
def test_search_defaults_to_published_mapper(victim, hub_directory, load_tiny_model, ghost_checkpoints, monkeypatch):
    model = load_tiny_model(victim)
    token_width = model.hf_model.get_input_embeddings().embedding_dim
    save_published_layout(hub_directory / FILE_NAMES[victim], TOKEN_COUNTS[victim], token_width)
    monkeypatch.setattr(ghost_setup, "check_components", lambda *_: None)
    settings = parse_ghost_settings(find_model(victim), "ghost", steps=3, lr=0.1, lambda_clip=0, lambda_reg=0)
    run_to_completion(ghost_setup.fit_mapper_if_missing(find_model(victim), settings), pytest.fail)
    mapper = ghost_setup.prepare_mapper(find_model(victim), settings)
    assert mapper.embedder == PUBLISHED_EMBEDDER
    embedder = load_embedder(str(ghost_checkpoints / "clip"))
    steps = list(search_embedding(model, embedder, mapper, make_image(64, 48), "boat", settings))
    assert [step.number for step in steps] == [1, 2, 3]

    save_published_layout(hub_directory / FILE_NAMES[victim], 10, token_width)
    mapper = ghost_setup.prepare_mapper(find_model(victim), settings)
    with pytest.raises(InputError, match=r"predicts tokens of shape \[10, "):
        next(search_embedding(model, embedder, mapper, make_image(64, 48), "boat", settings))
