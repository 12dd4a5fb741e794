"""`python -m tests.browser.tiny app`: run a module with the default models replaced by tiny random ones."""

import runpy
import sys
from contextlib import contextmanager

import torch

from bcr_core.models import model_cache
from bcr_core.models.encoders import ENCODERS
from bcr_core.models.encoders.standalone import StandaloneEncoder
from bcr_core.models.loading.catalogue import CATALOGUE
from bcr_core.models.untrained import build_untrained_model
from tests.conftest import TINY_SHAPES
from tests.ghost_models import build_cue_overrides
from tests.helper_models import override_helper_models
from tests.model_overrides import override_models
from tests.tiny_encoders import build_tiny_encoder


def create_always_yes_model(spec):
    """Return (model, processor) for a SmolVLM that answers yes to every prompt, so that every method optimises."""
    model, processor = build_untrained_model(spec, torch.float32, torch.device("cpu"), TINY_SHAPES)
    yes_ids, no_ids = model_cache.create_adapter(spec, model, processor).yes_no_ids
    # No layer writes to dimension 0 of the residual stream, which the head maps to a positive yes-no logit margin.
    model.get_input_embeddings().weight.data[:, 0] = 0.3
    for layer in model.model.text_model.layers:
        layer.self_attn.o_proj.weight.data[0] = 0
        layer.mlp.down_proj.weight.data[0] = 0
    head = model.get_output_embeddings().weight.data
    head[no_ids] = head[yes_ids[0]].clone()
    head[no_ids, 0] -= 0.4
    return model, processor


@contextmanager
def override_default_models():
    """Replace every trained network of the default wide reach with a tiny random or scripted one."""
    models = {
        CATALOGUE[model_id].repo: create_always_yes_model(CATALOGUE[model_id])
        for model_id in ("smolvlm-256m", "smolvlm-500m")
    }
    encoders = {spec.repo: StandaloneEncoder(spec, build_tiny_encoder(spec)) for spec in ENCODERS.values()}
    with override_models(models | encoders | build_cue_overrides()), override_helper_models():
        yield


if __name__ == "__main__":
    with override_default_models():
        runpy.run_module(sys.argv.pop(1), run_name="__main__")
