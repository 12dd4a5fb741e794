"""BCR+'s references, with a scripted segmenter."""

import numpy as np
import pytest
import torch
from PIL import Image

from bcr_core.errors import LoadError
from bcr_core.evaluation.response_cache import ResponseCache
from bcr_core.images.boxes import Box
from bcr_core.methods.bcr_plus.references import build_references
from bcr_core.methods.configs.bcr_plus import ReferenceConfig
from bcr_core.models.inference.tower import encode_image
from tests.attack_inputs import TinyLoader, make_attack_input

BOX = Box(40, 20, 120, 100)
OBJECT = Box(40, 20, 70, 100)
BYSTANDER = Box(95, 50, 115, 70)  # another object in the same box


@pytest.fixture
def build(load_tiny_model, monkeypatch):
    image = Image.new("RGB", (160, 120), "green")
    image.paste("red", OBJECT)
    image.paste("blue", BYSTANDER)

    def build_for(name="dog", outline=OBJECT, yes_increase=0.0):
        def segment_box(*_):
            if isinstance(outline, Exception):
                raise outline
            return outline

        attack_input = make_attack_input(load_tiny_model("llava-1.5-7b"), image, [BOX], name)
        monkeypatch.setattr(TinyLoader, "segment_box", segment_box)
        monkeypatch.setattr(ResponseCache, "get_p_yes", lambda self, _: yes_increase * (self is not control))
        control = attack_input.inpainted
        return build_references(attack_input, ReferenceConfig()), attack_input

    return build_for


def count_pixels(image, box, colour):
    return int((np.asarray(image.crop(box)) == colour).all(-1).sum())


def test_references_remove_outline_and_keep_rest_of_box(build):
    references, attack_input = build()
    for image in references.images:
        assert count_pixels(image, OBJECT, (255, 0, 0)) == 0
        assert count_pixels(image, BYSTANDER, (0, 0, 255)) == BYSTANDER.area
    tokens = torch.stack([encode_image(attack_input.model, image).tokens for image in references.images])
    assert len(tokens) == 3
    torch.testing.assert_close(references.features.tokens, tokens.mean(0))


@pytest.mark.parametrize(
    "options",
    [{"name": None}, {"outline": Box(40, 20, 44, 24)}, {"yes_increase": 0.9}, {"outline": LoadError("offline")}],
    ids=["no name", "tiny outline", "still visible", "no segmenter"],
)
def test_references_fall_back_to_whole_box(build, options, caplog):
    references, _ = build(**options)
    assert list(references.regions) == [BOX]
    assert all(count_pixels(image, BYSTANDER, (0, 0, 255)) == 0 for image in references.images)
    assert ("offline" in caplog.text) == isinstance(options.get("outline"), Exception)
