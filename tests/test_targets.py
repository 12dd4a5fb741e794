import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from bcr_core.errors import InputError
from bcr_core.events import run_to_completion
from bcr_core.images.boxes import Box, Point
from bcr_core.images.regions import Mask, Target, rasterise_regions
from bcr_core.models.detectors import segmenter
from bcr_core.targets import MarkedTarget, parse_targets, resolve_targets
from tests.conftest import ROOT, make_image

SIZE = (120, 80)
A, B, C = Box(1, 2, 30, 20), Box(40, 10, 60, 50), Box(70, 10, 90, 30)


def build_marks(*raw_marks):
    return [("box" if isinstance(value, Box) else "object", value) for value in raw_marks]


@pytest.mark.parametrize(
    ("raw_marks", "targets"),
    [
        ((A, B), {None: (A, B)}),
        (("dog", A, B), {"dog": (A, B)}),
        ((A, "Dogs", B), {"dog": (A, B)}),
        ((A, B, "person", C, "dog"), {"person": (A, B), "dog": (C,)}),
        ((A, "dog", B, "cat", C, "the dog"), {"dog": (A, C), "cat": (B,)}),
        ((A, None, B, "cat"), {None: (A,), "cat": (B,)}),
    ],
)
def test_parse_targets_groups_regions_by_name(raw_marks, targets):
    assert parse_targets(build_marks(*raw_marks), SIZE) == [MarkedTarget(*target) for target in targets.items()]


@pytest.mark.parametrize(
    "raw_marks",
    [
        ("person", "dog", A, B),
        ("person", A, "dog", B),
        (A, B, "person", "dog"),
        (A, "person", B, "dog", C),
        (A, B, "person and dog"),
    ],
)
def test_parse_targets_rejects_ambiguous_order(raw_marks):
    with pytest.raises(InputError, match="--box A --object '?person'? --box B --object '?dog"):
        parse_targets(build_marks(*raw_marks), SIZE)


@pytest.mark.parametrize(
    ("raw_marks", "cause"),
    [
        ([("object", "dog")], "no box"),
        ([("box", A), ("object", " ")], "no name"),
        ([("circle", A)], "Unknown mark kind"),
        ([("point", "120,5")], "outside"),
        ([("point", (5, -1))], "outside"),
        ([("point", "0.5,0.5")], "fractions"),
        ([("point", "1,2,3")], "two numbers"),
        ([("point", "1,2")] * 33, "at most 32"),
        ([("box", "0,0,60,80"), ("mask", rasterise_regions([Box(60, 0, 120, 80)], SIZE))], "whole photo"),
    ],
)
def test_parse_targets_rejects_invalid_marks(raw_marks, cause):
    with pytest.raises(InputError, match=cause):
        parse_targets(raw_marks, SIZE)


def test_parse_targets_imports_no_torch():
    code = (
        "import sys; from bcr_core.targets import parse_targets;"
        "parse_targets([('point', '1,2'), ('object', 'dog')], (50, 50)); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_resolve_segments_point_at_image_resolution(monkeypatch):
    """The image is twice SAM's input resolution."""
    object_box = Box(100, 100, 400, 300)

    class NestedMaskSegmenter:
        def predict_masks(self, image, point):
            assert image.size == (1024, 512) and point == (150, 125)
            parts = [[Box(0, 0, 900, 500)], [object_box, Box(800, 10, 804, 14)], [Box(140, 120, 160, 130)]]
            masks = np.stack([rasterise_regions(boxes, image.size) for boxes in parts])
            masks[1, 200:204, 200:204] = False
            return masks, np.array([0.3, 0.7, 0.99])

    monkeypatch.setattr(segmenter, "load_segmenter", NestedMaskSegmenter)
    image = make_image(64, 32).resize((2048, 1024))
    marked = parse_targets([("box", A), ("point", "300, 250"), ("object", "dog")], image.size)
    assert marked == [MarkedTarget("dog", (A, Point(300, 250)))]
    (target,) = run_to_completion(resolve_targets(marked, image))
    assert target == Target("dog", (A, target.regions[1]))
    assert target.regions[1].box == (194, 194, 806, 606) and target.regions[1].pixels.mean() > 0.999


def test_segmenter_rejects_full_and_empty_candidates():
    masks = np.stack([np.ones((9, 9), bool), np.zeros((9, 9), bool)])
    assert segmenter.select_object_mask(masks, np.array([0.9, 0.9])) is None


def test_segment_caches_image_embedding(monkeypatch):
    torch.manual_seed(0)
    vision = dict(hidden_size=16, mlp_dim=16, num_hidden_layers=1, num_attention_heads=1, global_attn_indexes=[])
    config = transformers.SamConfig(vision_config=vision, mask_decoder_config={"mlp_dim": 16})
    sam = segmenter.Segmenter(
        transformers.SamModel(config), transformers.SamProcessor(transformers.SamImageProcessor())
    )
    monkeypatch.setattr(segmenter, "load_segmenter", lambda: sam)
    encoded = []
    sam.hf_model.vision_encoder.register_forward_hook(lambda *_: encoded.append(1))
    for seed, point, passes in ((0, (10, 10), 1), (0, (90, 50), 1), (1, (90, 50), 2)):
        assert isinstance(segmenter.segment_object(make_image(*SIZE, seed), point), Mask)
        assert len(encoded) == passes


@pytest.mark.parametrize(
    ("marks", "expected"),
    [
        ([("find", "faces"), ("find", "dog"), ("box", A), ("object", "face")], ["cover", "perturb", "perturb"]),
        ([("find", "face"), ("action", "perturb"), ("find", "text")], ["perturb", "cover"]),
        ([("action", "Cover"), ("find", "dog"), ("box", A), ("action", "perturb")], ["cover", "perturb"]),
        ([("box", A), ("object", "dog"), ("action", "cover"), ("box", B), ("object", "dog")], ["cover", "perturb"]),
        ([("box", A), ("object", "dog"), ("box", B), ("action", "cover"), ("object", "cat")], ["perturb", "cover"]),
    ],
)
def test_action_applies_to_the_preceding_target_or_to_all(marks, expected):
    assert [target.action for target in parse_targets(marks, SIZE)] == expected


def test_two_actions_for_one_target_are_rejected():
    with pytest.raises(InputError, match="both cover and perturb"):
        parse_targets([("box", A), ("action", "cover"), ("box", B), ("action", "perturb")], SIZE)
