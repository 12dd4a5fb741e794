import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

from bcr_core.models import model_cache
from bcr_core.models.loading.catalogue import CATALOGUE, find_model
from bcr_core.models.untrained import build_untrained_model

pytest_plugins = ["tests.ghost_models"]

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "assets" / "examples"
TINY_SHAPES = (32, 64, 2), (64, 64, 2, 2, 2, 768)
FAMILIES = [id for id in CATALOGUE if "500m" not in id]


def pytest_collection_modifyitems(items):
    """Schedule the slow tests on trained weights first, so that the other worker is not idle at the end."""
    items.sort(key=lambda item: item.path.name != "test_trained.py")


def make_image(width, height, seed=0):
    """Return a smooth random colour image with a little noise."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(30, 226, (9, 12, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    return Image.fromarray((np.asarray(coarse) + rng.normal(0, 4, (height, width, 3))).clip(0, 255).astype(np.uint8))


def run_bcr_subprocess(*arguments, cwd=None, env=None):
    """Run `bcr` in a subprocess, and return the `CompletedProcess`."""
    command = [sys.executable, "-m", "bcr_core", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd or ROOT, env=env)


@pytest.fixture(scope="session", autouse=True)
def state_directory(tmp_path_factory):
    """Redirect the user's state directory, for subprocesses too."""
    directory = tmp_path_factory.mktemp("state")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(directory))
        yield directory


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Return a function that runs `bcr` in this process and returns (exit status, stdout or its JSON, stderr)."""
    from bcr_core.cli import main

    def run_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["bcr", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, err = capsys.readouterr()
        return exit_info.value.code, json.loads(out) if out and "--json" in arguments else out, err

    return run_main


@pytest.fixture(scope="session")
def save_tiny_model(tmp_path_factory):
    """Return a function that saves a tiny random model and its processor for a catalogue id, and returns the path."""
    cache = {}

    def save_model(id):
        if id not in cache:
            hf_model, processor = build_untrained_model(
                replace(CATALOGUE[id], depth=3), torch.float32, torch.device("cpu"), TINY_SHAPES
            )
            for name, weight in hf_model.named_parameters():  # otherwise every image gets the same caption
                if weight.ndim == 2 and "embed_tokens" not in name and "shared" not in name and "blip2" not in id:
                    weight.data *= 4
                if name == "query_tokens":
                    weight.data.normal_(generator=torch.Generator().manual_seed(0))
            if id.endswith("single"):
                processor.image_processor.do_image_splitting = False
            if id.startswith("qwen"):
                hf_model.generation_config.repetition_penalty = 1.05
            cache[id] = str(tmp_path_factory.mktemp(id))
            hf_model.save_pretrained(cache[id])
            processor.save_pretrained(cache[id])
        return cache[id]

    return save_model


@pytest.fixture(scope="session")
def load_tiny_model(save_tiny_model):
    """Return a function that loads the adapter of a saved tiny model through `from_pretrained`, in fp32."""
    cache = {}

    def load_model(id):
        if id not in cache:
            entry = find_model(save_tiny_model(id))
            cache[id] = model_cache.create_adapter(entry, *model_cache.read_weights(entry, torch.float32))
        return cache[id]

    return load_model


@pytest.fixture(scope="session")
def always_yes_model(tmp_path_factory):
    """Return the path of a tiny random LLaVA that always answers yes, so that no box is `not seen`."""
    hf_model, processor = build_untrained_model(
        replace(CATALOGUE["llava-1.5-7b"], depth=3), torch.float32, torch.device("cpu"), TINY_SHAPES
    )
    for name, weight in hf_model.named_parameters():
        if weight.ndim == 2 and "embed_tokens" not in name:
            weight.data *= 4
    yes, no = model_cache.create_adapter(CATALOGUE["llava-1.5-7b"], hf_model, processor).yes_no_ids
    # No layer writes to the residual stream's first dimension, and the head reads it as a margin of yes over no.
    hf_model.get_input_embeddings().weight.data[:, 0] = 0.3
    for layer in hf_model.model.language_model.layers:
        layer.self_attn.o_proj.weight.data[0] = 0
        layer.mlp.down_proj.weight.data[0] = 0
    head = hf_model.get_output_embeddings().weight.data
    head[no] = head[yes[0]].clone()
    head[no, 0] -= 10
    directory = str(tmp_path_factory.mktemp("always-yes"))
    hf_model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def smallest_model(save_tiny_model):
    """Return the path of the fastest tiny model."""
    return save_tiny_model("llava-1.5-7b")


@pytest.fixture(autouse=True)
def disable_ocr_upscaling(monkeypatch):
    """The tests' text is large, and upscaling small images to RapidOCR's default takes seconds."""
    monkeypatch.setattr("bcr_core.models.detectors.ocr.DEFAULT_MIN_SIDE", 128)


@pytest.fixture(autouse=True)
def skip_box_segmentation(request, monkeypatch):
    """SAM takes seconds per box, and only the tests on trained weights have an object to outline."""
    if request.path.name != "test_trained.py":
        monkeypatch.setattr("bcr_core.models.loader.ModelLoader.segment_box", lambda self, image, box: box)
