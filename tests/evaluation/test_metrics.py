import numpy as np
import pytest
import torch
import transformers as t
from PIL import Image
from pytest import approx
from torchmetrics.functional.image import structural_similarity_index_measure

from bcr_core.evaluation import fidelity
from bcr_core.evaluation.metrics import compute_caption_scores, compute_semantic_drift
from bcr_core.images.boxes import Box, compute_coverage
from bcr_core.images.io import load_image
from bcr_core.models.detectors.objects import Detector, GroundingDino, load_detector
from bcr_core.models.untrained import build_tokenizer
from bcr_core.text.parsing import extract_noun_phrases
from tests.conftest import EXAMPLES, make_image

CLEAN = "The image shows a dog, two benches and a red ball under a tree."


def test_extract_noun_phrases():
    assert extract_noun_phrases(CLEAN) == {"dog": "dog", "bench": "bench", "red ball": "ball", "tree": "tree"}


def test_caption_scores_match_a_manual_calculation():
    # Kept: bench, of four. New: blue ball (not found), cat (not found), kite (found), pond (unchecked), of five.
    detector_scores = {"blue ball": 0.1, "cat": 0.29, "kite": 0.3, "pond": None}
    caption = "In the foreground there is a bench, a blue ball, a cat, a kite and a pond."
    scores = compute_caption_scores(
        CLEAN, caption, "dog", lambda words: {word: detector_scores[word] for word in words}
    )
    assert scores == {
        **{"C": 1, "GP": 1 / 4, "GP_rest": 1 / 3, "GH": 2 / 5, "GH_head": 1 / 5, "GH_most": 2 / 5},
        **{"invented": ["blue ball", "cat"], "unchecked": ["pond"]},
    }


def test_caption_scores_are_none_for_empty_sets():
    scores = compute_caption_scores("This is an image.", "It is a scene.", "dog", dict.fromkeys)
    assert [scores[name] for name in ("C", "GP", "GH")] == [None] * 3
    assert compute_caption_scores(CLEAN, "A puppy sleeps.", "dog", dict.fromkeys)["C"] == 0


def test_semantic_drift_increases_with_dissimilarity():
    assert (
        0
        < compute_semantic_drift(CLEAN, "A dog sits by a bench and a tree.")
        < compute_semantic_drift(CLEAN, "Tax is due in May.")
    )


def test_ssim_equals_torchmetrics_and_lpips_grows():
    image = make_image(200, 600)
    slight, strong = image.copy(), image.copy()
    strong.paste(make_image(90, 500, 1), (30, 40))
    slight.paste(Image.blend(image, strong, 0.1))
    a, b = (torch.from_numpy(np.array(version)).permute(2, 0, 1)[None] / 255 for version in (image, strong))
    assert fidelity.compute_ssim(image, strong) == approx(
        float(structural_similarity_index_measure(a, b, data_range=1.0)), abs=1e-3
    )
    assert (
        0
        == fidelity.compute_lpips(image, image)
        < fidelity.compute_lpips(image, slight)
        < fidelity.compute_lpips(image, strong)
    )


def test_detr_detects_the_cup_and_returns_none_for_unknown_classes():
    image, detector = load_image(EXAMPLES / "coffee.png"), load_detector("detr")
    scores = detector.score_names(image, ["white mug", "giraffe", "saucer", "hat"])
    assert scores["white mug"] > 0.9 > 0.1 > scores["giraffe"] and scores["saucer"] is scores["hat"] is None
    assert compute_coverage([Box(160, 5, 420, 320)], detector.locate_objects(image, "cup")[0]) > 0.9


TINY_CONFIG = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def build_owlv2():
    config = t.Owlv2Config(
        text_config={**TINY_CONFIG, "vocab_size": 768},
        vision_config={**TINY_CONFIG, "image_size": 64},
        projection_dim=32,
    )
    tokenizer = build_tokenizer()
    tokenizer.model_max_length = 16
    return t.Owlv2ForObjectDetection(config), t.Owlv2Processor(
        t.Owlv2ImageProcessor(size={"height": 64, "width": 64}), tokenizer
    )


def build_grounding_dino():
    swin = t.SwinConfig(embed_dim=8, depths=[1, 1, 1, 1], num_heads=[1, 1, 1, 1], out_indices=[2, 3, 4])
    sizes = {
        "d_model": 32,
        "encoder_layers": 1,
        "decoder_layers": 2,
        "encoder_ffn_dim": 32,
        "decoder_ffn_dim": 32,
        "num_queries": 5,
    }
    config = t.GroundingDinoConfig(backbone_config=swin, text_config={**TINY_CONFIG, "model_type": "bert"}, **sizes)
    images = t.GroundingDinoImageProcessor(size={"shortest_edge": 224, "longest_edge": 400})
    vocabulary = [
        "[PAD]",
        *map(str, range(99)),
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *map(str, range(99, 1007)),
        ".",
        "dog",
        "boat",
    ]
    return t.GroundingDinoForObjectDetection(config), t.GroundingDinoProcessor(
        images, t.BertTokenizer({w: n for n, w in enumerate(vocabulary)})
    )


@pytest.mark.parametrize(("build", "detector_class"), [(build_owlv2, Detector), (build_grounding_dino, GroundingDino)])
def test_open_vocabulary_detectors_agree_with_their_stock_post_processing(build, detector_class, tmp_path):
    torch.manual_seed(0)
    for part in build():
        part.save_pretrained(tmp_path)
    detector, image = detector_class("tiny", str(tmp_path)), make_image(120, 60)
    text = [["dog"]] if detector_class is Detector else "dog."
    inputs = detector.processor(images=image, text=text, return_tensors="pt").to(detector.hf_model.device)
    options = {"threshold": -1, "target_sizes": [(60, 120)]} | (
        {} if detector_class is Detector else {"input_ids": inputs["input_ids"]}
    )
    (stock,) = detector.processor.post_process_grounded_object_detection(detector.hf_model(**inputs), **options)
    assert detector.score_names(image, ["dog", "boat"])["dog"] == approx(stock["scores"].max().item(), abs=1e-4)
    _, boxes = detector.predict_candidates(image, ["dog"])
    centres = (stock["boxes"][:, :2] + stock["boxes"][:, 2:]) / 2
    torch.testing.assert_close(boxes[0, :, :2] * centres.new_tensor([120, 60]), centres, atol=0.01, rtol=0.01)
