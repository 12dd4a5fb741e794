"""Standalone encoders and every family's vision tower as surrogates."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from transformers import modeling_utils

from bcr_core import files
from bcr_core.errors import InputError
from bcr_core.models.encoders import ENCODERS, find_encoder, get_default_surrogates, vision_tower
from bcr_core.models.encoders.standalone import load_encoder
from bcr_core.models.inference import tower
from bcr_core.models.loading import hardware
from tests.conftest import FAMILIES, make_image
from tests.tiny_encoders import build_tiny_encoder


def assert_row_major_tokens(encoder, device):
    """Assert that changing one patch changes its own token most, and that the gradient reaches the pixels."""
    window = torch.rand(3, encoder.side, encoder.side, generator=torch.Generator().manual_seed(0)).to(device)
    changed = window.clone()
    changed[:, encoder.patch : 2 * encoder.patch, 2 * encoder.patch : 3 * encoder.patch] = 1
    depths = (0.5, 0.75, 1.0)
    before = encoder.extract_features(window[None], [(1.0, 0.4)], depths)[0]
    after = encoder.extract_features(changed.requires_grad_()[None], [(1.0, 0.4)], depths)[0]
    assert after.shape[:2] == (len(encoder.get_block_numbers(depths)), encoder.grid**2)
    distances = (after - before)[0].float().norm(dim=-1)
    assert distances.argmax() == encoder.grid + 2
    assert torch.autograd.grad(distances.sum(), changed)[0].any()


@pytest.mark.parametrize("id", ENCODERS)
def test_load_encoder_encodes_window(id, tmp_path):
    build_tiny_encoder(ENCODERS[id]).save_pretrained(tmp_path)
    encoder = load_encoder(replace(ENCODERS[id], repo=str(tmp_path)))
    assert_row_major_tokens(encoder, hardware.get_device())


def test_load_encoder_requests_no_safetensors_conversion(tmp_path, monkeypatch):
    spec, commit = replace(ENCODERS["clip-base"], repo="example/clip"), "a" * 40
    repository = tmp_path / "models--example--clip"
    model = build_tiny_encoder(spec)
    model.config.save_pretrained(repository / "snapshots" / commit)
    torch.save(model.state_dict(), repository / "snapshots" / commit / "pytorch_model.bin")
    files.write_atomically(repository / "refs" / "main", commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(modeling_utils, "is_offline_mode", lambda: False)
    monkeypatch.setattr(modeling_utils, "has_file", lambda *args, **kwargs: False)
    monkeypatch.setattr(modeling_utils, "Thread", create_thread := Mock())
    assert load_encoder(spec).grid == 14
    create_thread.assert_not_called()


@pytest.mark.parametrize("id", FAMILIES)
def test_tower_encoder_encodes_window(id, load_tiny_model):
    assert_row_major_tokens(vision_tower.TowerEncoder(load_tiny_model(id), cpu_grid=14), load_tiny_model(id).device)


@pytest.mark.parametrize("id", ["smolvlm-256m-single", "llava-1.5-7b", "qwen2.5-vl-7b"])
def test_full_view_window_matches_tower_output(id, load_tiny_model):
    encoder = vision_tower.TowerEncoder(load_tiny_model(id), cpu_grid=1000)
    encoded = tower.encode_image(load_tiny_model(id), make_image(448, 448))
    rows, columns = encoded.views.cells[encoded.views.is_patch].T
    actual = encoder.extract_features(encoded.views.pixels[:1] * encoder.std + encoder.mean, [(0, 0)], (1.0,))[0]
    expected = encoded.tokens[0][encoded.views.is_patch]
    torch.testing.assert_close(actual[-1, rows * encoder.grid + columns], expected, atol=1e-3, rtol=1e-3)


def test_find_encoder_accepts_id_or_repository():
    assert find_encoder(" SigLIP-base") is find_encoder("google/siglip-base-patch16-224")
    with pytest.raises(InputError, match="dinov2-small"):
        find_encoder("dino")


def test_default_surrogates_include_large_encoders_on_large_gpu(monkeypatch):
    monkeypatch.setattr(hardware, "has_large_gpu", lambda: False)
    small = set(get_default_surrogates())
    monkeypatch.setattr(hardware, "has_large_gpu", lambda: True)
    assert set(get_default_surrogates()) - small == {"clip-large-336", "siglip-so400m"}
