import pytest
import torch

from bcr_core.diagnostics import ghost_checks
from bcr_core.diagnostics.outcomes import CheckFailedError, CheckSkipped
from bcr_core.events import run_to_completion
from bcr_core.methods.ghost import decoder
from bcr_core.methods.ghost.mapper import MlpMapper
from bcr_core.models.loading import hardware
from tests.conftest import make_image
from tests.ghost_models import TINY_GHOST_SHAPES


@pytest.fixture
def run_check(load_tiny_model, monkeypatch):
    monkeypatch.setattr(ghost_checks, "SHAPES", TINY_GHOST_SHAPES)
    monkeypatch.setattr(hardware, "estimate_weights_gb", lambda spec: -100)
    checks = ghost_checks.get_ghost_checks(load_tiny_model("qwen2.5-vl-7b"), make_image(48, 48))
    return lambda name: run_to_completion(checks[name]())


def test_search_check_detects_zero_gradient(run_check, monkeypatch):
    assert "through 144 mapped tokens" in run_check("GHOST search")
    monkeypatch.setattr(MlpMapper, "predict_near", lambda self, embedding, _, tokens: tokens + 0 * embedding.sum())
    with pytest.raises(CheckFailedError, match="did not change"):
        run_check("GHOST search")


@pytest.mark.filterwarnings("ignore:invalid value")
def test_decoder_check_detects_nan(run_check, monkeypatch):
    assert "64 x 64" in run_check("GHOST decoder")
    encode_latent = decoder._encode_latent
    monkeypatch.setattr(decoder, "_encode_latent", lambda *args: encode_latent(*args) * torch.nan)
    with pytest.raises(CheckFailedError, match="constant"):
        run_check("GHOST decoder")


def test_checks_are_skipped_without_memory(run_check, monkeypatch):
    monkeypatch.setattr(hardware, "estimate_weights_gb", lambda spec: hardware.get_memory_gb())
    for name in ("GHOST search", "GHOST decoder"):
        with pytest.raises(CheckSkipped, match="needs over"):
            run_check(name)


def test_default_shapes_match_published_parameter_counts():
    with torch.device("meta"):
        networks = ghost_checks._build_decoder_networks(ghost_checks.GhostShapes())
        networks["embedder"] = ghost_checks.build_untrained_embedder(ghost_checks.GhostShapes()).hf_model
    millions = {name: round(sum(map(torch.numel, model.parameters())) / 1e6) for name, model in networks.items()}
    assert millions == {"embedder": 986, "text_encoder": 340, "unet": 870, "vae": 84, "image_normalizer": 0}
